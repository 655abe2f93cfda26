"""Answers in OpenAI's shapes, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import Any

from specformer_jax.engine.sequence import Completion, Delta
from specformer_jax.serve.bodies import Body, ChatBody
from specformer_jax.serve.errors import ApiError

Json = dict[str, Any]


class Reply:
    def __init__(self, body: Body, model: str) -> None:
        self._body, self._is_chat = body, isinstance(body, ChatBody)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._heading = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, deltas: AsyncIterable[Delta]) -> Json:
        done = {delta.index: delta.completion async for delta in deltas if delta.completion}
        choices = [
            self._choice(index, {"role": "assistant", "content": answer.text}, answer.finish_reason)
            for index, answer in sorted(done.items())
        ]
        return {**self._heading, "choices": choices, "usage": self._usage(list(done.values()))}

    async def events(self, deltas: AsyncIterable[Delta]) -> AsyncIterator[str]:
        done = []
        for index in range(self._body.n if self._is_chat else 0):
            yield self._chunk(index, {"role": "assistant", "content": ""})
        try:
            async for delta in deltas:
                if delta.text:
                    yield self._chunk(delta.index, {"content": delta.text})
                if delta.completion:
                    done.append(delta.completion)
                    yield self._chunk(delta.index, {}, delta.completion.finish_reason)
        except ApiError as error:  # The status has gone out already.
            yield _event(error.body)
            return
        if self._body.stream_options.include_usage:
            yield _event({**self._heading, "choices": [], "usage": self._usage(done)})
        yield "data: [DONE]\n\n"

    def _chunk(self, index: int, message: Json, finish_reason: str | None = None) -> str:
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        choices = [self._choice(index, message, finish_reason)]
        return _event({**self._heading, "choices": choices, **usage})

    def _choice(self, index: int, message: Json, finish_reason: str | None) -> Json:
        content: Json = {"text": message.get("content", "")}
        if self._is_chat:
            content = {"delta" if self._body.stream else "message": message}
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def _usage(self, answers: Sequence[Completion]) -> Json:
        prompt = sum(answer.prompt_tokens for answer in answers) // self._body.n
        written = sum(len(answer.token_ids) for answer in answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(answer.accepted_drafts for answer in answers),
                "rejected_prediction_tokens": sum(answer.rejected_drafts for answer in answers),
            },
        }


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
