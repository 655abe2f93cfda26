"""What the Responses and Messages APIs share: one answer as a row of blocks, in named events."""

import abc
import json
import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Literal

from specformer_jax.engine.sequence import Completion, Sequence
from specformer_jax.protocol.messages import Json
from specformer_jax.protocol.request import Request
from specformer_jax.serve.engine_thread import Ticket
from specformer_jax.serve.errors import ApiError
from specformer_jax.serve.message_parser import MessageParser, Piece
from specformer_jax.serve.replies import ReplyOptions
from specformer_jax.tokenizer.thinking_budget import count_thinking_tokens
from specformer_jax.tokenizer.tokenizer import Tokenizer

# Agents give up on a silent stream, and a CPU may need minutes for their first prompt.
SECONDS_BETWEEN_PINGS = 10.0


@dataclass
class Block:
    kind: Literal["thinking", "text", "call"]
    index: int
    # Of the tool that a call is to.
    name: str = ""
    # Its text, or a call's arguments.
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(abc.ABC):
    """A whole reply is what the events of its stream add up to."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, options: ReplyOptions, streams: bool
    ) -> None:
        self._request, self._tokenizer, self._model = request, tokenizer, options.model_name
        self._parser = MessageParser(
            request.tools, request.thinking, options.moves_thinking, streams
        )
        self._blocks: list[Block] = []
        self._open: Block | None = None
        self._cached_tokens = self._thinking_tokens = 0
        self._stop_string: str | None = None
        self._answer: Completion | None = None

    async def whole(self, ticket: Ticket) -> Json:
        async for _ in self._events(ticket):
            pass
        return self._snapshot()

    async def events(self, ticket: Ticket) -> AsyncIterator[str]:
        try:
            async for event in self._events(ticket):
                yield self._sent(event)
        except ApiError as error:  # The status has gone out already.
            yield self._sent(self._failure(error))

    def _sent(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    async def _events(self, ticket: Ticket) -> AsyncIterator[Json]:
        for event in self._beginning():
            yield event
        async for update in ticket.updates(SECONDS_BETWEEN_PINGS):
            if update is None:
                yield self._ping()
                continue
            sequence, delta = update
            if delta.completion:
                self._answer, self._stop_string = delta.completion, sequence.stop_string
            for piece in self._parser.feed(delta.text, bool(delta.completion)):
                for event in self._take(piece):
                    yield event
            if delta.completion:
                for event in self._finish(sequence, delta.completion):
                    yield event

    def _take(self, piece: Piece) -> Iterator[Json]:
        kind = piece.kind
        if kind == "whole" or kind == "broken":
            yield from self._close(kind == "whole")
            return
        if kind != "arguments" and (self._open is None or self._open.kind != kind):
            yield from self._close(is_whole=True)
            self._open = Block(kind, len(self._blocks), piece.text if kind == "call" else "")
            self._blocks.append(self._open)
            yield from self._opened(self._open)
        if kind != "call" and self._open:
            self._open.pieces.append(piece.text)
            yield from self._grown(self._open, piece.text)

    def _close(self, is_whole: bool) -> Iterator[Json]:
        if block := self._open:
            block.is_whole, self._open = is_whole, None
            yield from self._closed(block)

    def _finish(self, sequence: Sequence, answer: Completion) -> Iterator[Json]:
        yield from self._close(answer.finish_reason == "stop")
        self._cached_tokens = sequence.cached_tokens
        if self._blocks and self._blocks[0].kind == "thinking":
            self._thinking_tokens = count_thinking_tokens(answer.token_ids, self._tokenizer)
        yield from self._ending()

    @abc.abstractmethod
    def _snapshot(self) -> Json:
        """The reply, before its first block or after its last."""

    @abc.abstractmethod
    def _beginning(self) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _ping(self) -> Json: ...

    @abc.abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _grown(self, block: Block, text: str) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _closed(self, block: Block) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _ending(self) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _failure(self, error: ApiError) -> Json: ...
