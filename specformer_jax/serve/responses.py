"""An answer in the shapes of OpenAI's Responses API."""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

from specformer_jax.protocol.messages import Json
from specformer_jax.protocol.request import Request
from specformer_jax.protocol.responses import CUSTOM_INPUT, ResponsesBody
from specformer_jax.serve.blocks import Block, BlockReply
from specformer_jax.serve.choices import new_id
from specformer_jax.serve.errors import ApiError
from specformer_jax.serve.replies import ReplyOptions
from specformer_jax.tokenizer.tokenizer import Tokenizer

_ITEM_PREFIXES = {"text": "msg", "thinking": "rs", "call": "fc"}
_EVENT_NAMES = {
    "text": "output_text",
    "thinking": "reasoning_text",
    "call": "function_call_arguments",
}


class ResponsesReply(BlockReply):
    def __init__(
        self, body: ResponsesBody, request: Request, tokenizer: Tokenizer, options: ReplyOptions
    ) -> None:
        super().__init__(request, tokenizer, options, body.stream)
        self._tools = {tool.full_name: tool for tool in body.offered}
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._heading = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "store": False,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": body.text.format},
        }

    def _sent(self, event: Json) -> str:
        return super()._sent({**event, "sequence_number": next(self._numbers)})

    def _snapshot(self) -> Json:
        status, details = "completed" if self._answer else "in_progress", None
        if self._answer and self._answer.finish_reason == "length":
            status, details = "incomplete", {"reason": "max_output_tokens"}
        outcome = {"status": status, "incomplete_details": details, "error": None}
        return {**self._heading, **outcome, "output": self._output, "usage": self._usage()}

    def _beginning(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._snapshot()}
        yield self._ping()

    def _ping(self) -> Json:
        return {"type": "response.in_progress", "response": self._snapshot()}

    def _opened(self, block: Block) -> Iterator[Json]:
        if self._is_custom(block):  # Its input is no JSON, so no client could tell a broken one.
            return
        yield self._item_event("added", self._item(block, "in_progress"))
        if block.kind != "call":
            yield self._event("content_part.added", block, part=_part(block))

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        if not self._is_custom(block):
            yield self._event(f"{_EVENT_NAMES[block.kind]}.delta", block, delta=text)

    def _closed(self, block: Block) -> Iterator[Json]:
        if self._is_custom(block) and not block.is_whole:
            return
        item = self._item(block, "completed" if block.is_whole else "incomplete")
        if self._is_custom(block):
            yield self._item_event("added", {**item, "input": "", "status": "in_progress"})
            yield self._event("custom_tool_call_input.delta", block, delta=item["input"])
            yield self._event("custom_tool_call_input.done", block, input=item["input"])
        elif block.kind == "call":
            call = {"name": item["name"], "arguments": block.text}
            yield self._event("function_call_arguments.done", block, **call)
        else:
            yield self._event(f"{_EVENT_NAMES[block.kind]}.done", block, text=block.text)
            yield self._event("content_part.done", block, part=_part(block))
        yield self._item_event("done", item)
        self._output.append(item)

    def _ending(self) -> Iterator[Json]:
        response = self._snapshot()
        yield {"type": f"response.{response['status']}", "response": response}

    def _failure(self, error: ApiError) -> Json:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        outcome = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return {"type": "response.failed", "response": self._snapshot() | outcome}

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._tools[block.name].type == "custom"

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": _item_id(block), "status": status}
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": content}
        if block.kind == "thinking":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        tool = self._tools[block.name]
        item |= {"call_id": f"call_{block.id}", "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.type == "function":
            return {**item, "type": "function_call", "arguments": block.text}
        # A model that misnames the argument then hears from the tool what was wrong.
        text = json.loads(block.text).get(CUSTOM_INPUT)
        text = text if isinstance(text, str) else block.text
        return {**item, "type": "custom_tool_call", "input": text}

    def _item_event(self, step: str, item: Json) -> Json:
        index = len(self._output)
        return {"type": f"response.output_item.{step}", "output_index": index, "item": item}

    def _event(self, kind: str, block: Block, **fields: Any) -> Json:
        event = {"type": f"response.{kind}", "item_id": _item_id(block), **fields}
        if block.kind != "call":
            event["content_index"] = 0
        if kind.startswith("output_text"):
            event["logprobs"] = []
        return {**event, "output_index": len(self._output)}

    def _usage(self) -> Json | None:
        if self._answer is None:
            return None
        prompt, written = self._answer.prompt_tokens, len(self._answer.token_ids)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": self._thinking_tokens},
            "total_tokens": prompt + written,
        }


def _item_id(block: Block) -> str:
    return f"{_ITEM_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Json:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
