"""An answer in the shapes of Anthropic's Messages API."""

import json
from collections.abc import Iterator

from specformer_jax.protocol.anthropic import MessagesBody
from specformer_jax.protocol.messages import Json
from specformer_jax.protocol.request import Request
from specformer_jax.serve.blocks import Block, BlockReply
from specformer_jax.serve.choices import new_id
from specformer_jax.serve.errors import ApiError
from specformer_jax.serve.replies import ReplyOptions
from specformer_jax.tokenizer.tokenizer import Tokenizer

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def __init__(
        self, body: MessagesBody, request: Request, tokenizer: Tokenizer, options: ReplyOptions
    ) -> None:
        super().__init__(request, tokenizer, options, body.stream)
        self._id, self._cap = new_id("msg"), body.max_tokens

    def _snapshot(self) -> Json:
        message = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        content = [_content(block) for block in self._blocks]
        return {**message, "content": content, **self._stop(), "usage": self._usage()}

    def _beginning(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._snapshot()}

    def _ping(self) -> Json:
        return {"type": "ping"}

    def _opened(self, block: Block) -> Iterator[Json]:
        yield _event("start", block, content_block=_content(block))

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield _event("delta", block, delta={"type": kind, key: text})

    def _closed(self, block: Block) -> Iterator[Json]:
        is_cut_short = self._stop()["stop_reason"] not in (None, "end_turn", "tool_use")
        if block.kind == "call" and not (block.is_whole or is_cut_short):
            # Anthropic's clients complete partial JSON, and would run what is left of the call.
            raise ApiError(500, "The model wrote a malformed tool call. Try again.")
        if block.kind == "thinking":
            yield _event("delta", block, delta={"type": "signature_delta", "signature": block.id})
        yield _event("stop", block)

    def _ending(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _failure(self, error: ApiError) -> Json:
        return error.anthropic_body

    def _stop(self) -> Json:
        if self._answer is None:
            reason = None
        elif self._answer.finish_reason == "length":
            is_full = self._cap is not None and len(self._answer.token_ids) < self._cap
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif self._stop_string is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self._parser.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self._stop_string}

    def _usage(self) -> Json:
        """Here the input leaves the cached tokens out."""
        return {
            "input_tokens": len(self._request.prompt) - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self._answer.token_ids) if self._answer else 0,
            "output_tokens_details": {"thinking_tokens": self._thinking_tokens},
        }


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "thinking":  # Clients need a signature. Nothing here checks it.
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    arguments = json.loads(block.text) if block.is_whole else {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _event(step: str, block: Block, **fields: Json) -> Json:
    return {"type": f"content_block_{step}", "index": block.index, **fields}
