"""An answer's text, as it comes, parted into thinking, content and tool calls."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from specformer_jax.tokenizer.thinking import Thinking, ThinkingParser
from specformer_jax.tokenizer.tool_calls import Tools
from specformer_jax.tokenizer.tool_formats.base import Call
from specformer_jax.tokenizer.tool_parser import ToolParser

Json = dict[str, Any]


class MessageParser:
    """Gives the `delta`s of a stream. However the text is cut, they add up to one message."""

    def __init__(self, tools: Tools | None, thinking: Thinking, moves_thinking: bool) -> None:
        self.calls = 0
        self._tools, self._moves_thinking = tools, moves_thinking
        self._thinking, self._answer = ThinkingParser(thinking), tools and ToolParser(tools)
        self._space: list[str] = []

    def feed(self, text: str, is_last: bool) -> Iterator[Json]:
        answer = ""
        for kind, part in self._thinking.feed(text, is_last):
            if kind == "answer":
                answer += part
            elif not self._moves_thinking:
                yield from self._content(part)
            elif kind == "thinking":  # Clients read one name or the other.
                yield {"reasoning_content": part, "reasoning": part}
        for item in self._answer.feed(answer, is_last) if self._answer else [answer]:
            yield from self._call(item) if isinstance(item, Call) else self._content(item)
        if is_last and not self.calls and (space := "".join(self._space)):
            yield {"content": space}

    def _content(self, text: str) -> Iterator[Json]:
        """The whitespace before and between calls is no content, so it waits for what follows."""
        if shown := text.rstrip() if self._tools else text:
            yield {"content": "".join([*self._space, shown])}
            self._space = []
        self._space.append(text[len(shown) :])

    def _call(self, call: Call) -> Iterator[Json]:
        assert self._tools is not None
        self._space = []
        if self._tools.is_parallel or not self.calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            entry = {"index": self.calls, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            yield {
                "tool_calls": [{**entry, "function": {"name": call.name, "arguments": arguments}}]
            }
            self.calls += 1
