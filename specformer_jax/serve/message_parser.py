"""An answer's text, as it comes, parted into thinking, content and tool calls."""

import json
from collections.abc import Iterator
from typing import Literal, NamedTuple

from specformer_jax.tokenizer.thinking import Thinking, ThinkingParser
from specformer_jax.tokenizer.tool_calls import Tools, parse_arguments
from specformer_jax.tokenizer.tool_formats.base import Call
from specformer_jax.tokenizer.tool_parser import CallPiece, ToolParser


class Piece(NamedTuple):
    """A `call` holds a tool's name. Its `arguments` follow, and then `whole` or `broken`."""

    kind: Literal["thinking", "text", "call", "arguments", "whole", "broken"]
    text: str = ""


class MessageParser:
    """However the text is cut, the pieces add up to one message.

    Only if it `streams` can a call be broken. Its arguments then lack their last brace, so that no
    client takes them for JSON, and what the model wrote follows as text.
    """

    def __init__(
        self, tools: Tools | None, thinking: Thinking, moves_thinking: bool, streams: bool = False
    ) -> None:
        self.calls = 0  # The whole ones.
        self._tools, self._moves_thinking = tools, moves_thinking
        self._thinking = ThinkingParser(thinking)
        self._answer = ToolParser(tools, streams) if tools else None
        self._space: list[str] = []
        # What has been given of a call that has not ended.
        self._arguments: list[str] = []

    def feed(self, text: str, is_last: bool) -> Iterator[Piece]:
        answer = ""
        for kind, part in self._thinking.feed(text, is_last):
            if kind == "answer":
                answer += part
            elif not self._moves_thinking:
                yield from self._content(part)
            elif kind == "thinking":
                yield Piece("thinking", part)
        for item in self._answer.feed(answer, is_last) if self._answer else [answer]:
            if isinstance(item, str):
                yield from self._break_call()
                yield from self._content(item)
            elif self._tools and self.calls and not self._tools.is_parallel:
                self._space = []
            else:
                yield from self._end_call(item) if isinstance(item, Call) else self._go_on(item)
        if is_last and not self.calls and (space := "".join(self._space)):
            yield Piece("text", space)

    def _content(self, text: str) -> Iterator[Piece]:
        """The whitespace before and between calls is no content, so it waits for what follows."""
        if shown := text.rstrip() if self._tools else text:
            yield Piece("text", "".join([*self._space, shown]))
            self._space = []
        self._space.append(text[len(shown) :])

    def _go_on(self, piece: CallPiece) -> Iterator[Piece]:
        if not self._arguments:
            yield Piece("call", piece.name)
        self._arguments.append(piece.arguments)
        if piece.arguments:
            yield Piece("arguments", piece.arguments)

    def _end_call(self, call: Call) -> Iterator[Piece]:
        given, rest = "".join(self._arguments), json.dumps(call.arguments, ensure_ascii=False)
        if rest.startswith(given):
            rest = rest.removeprefix(given)
        elif parse_arguments(given + "}") == call.arguments:  # With the model's own spacing.
            rest = "}"
        else:
            yield from self._break_call()
        yield from self._go_on(CallPiece(call.name, rest))
        yield Piece("whole")
        self._arguments, self._space = [], []
        self.calls += 1

    def _break_call(self) -> Iterator[Piece]:
        if self._arguments:
            yield Piece("broken")
        self._arguments = []
