"""Turns and tools as ShareGPT, TRL and others write them, brought into OpenAI's form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from specformer_jax.datasets.fields import (
    BadRecordError,
    Fields,
    as_list,
    as_mapping,
    as_structure,
    as_text,
    show,
)
from specformer_jax.protocol.errors import RequestError
from specformer_jax.protocol.messages import ChatMessage
from specformer_jax.tokenizer.prompt import Message

_CALLER = "function_call"  # ShareGPT's role for a turn whose words are calls.
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(
        ["assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard", _CALLER], "assistant"
    ),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
_CONTENT_KEYS = ("content", "value", "text")
_TOOL_KEYS = {"type", "function", "parameters", "description"}


def read_messages(items: Sequence[Any]) -> list[Message]:
    return [_message(item, number) for number, item in enumerate(items, 1) if item is not None]


def read_history(value: Any) -> list[Message] | None:
    """Alpaca's pairs of a question and its answer, or a list of messages."""
    if (items := as_list(value)) is None:
        return None
    pairs = [pair for pair in map(as_list, items) if pair and len(pair) == 2]
    if len(pairs) == len(items):
        roles = ("user", "assistant")
        items = [{"role": r, "content": c} for p in pairs for r, c in zip(roles, p, strict=True)]
    try:
        return read_messages(items)
    except (BadRecordError, RequestError):
        return None


def _message(item: Any, number: int) -> Message:
    if isinstance(item, Message):
        item = {**item.details, "role": item.role, "content": item.content}
    name = f"message {number}"
    if not isinstance(item, Mapping):
        raise BadRecordError(f"{name} needs a role and content, but is {show(item)}.")
    fields = Fields(item)
    speaker = fields.first("role", "from")[1]
    written = None if speaker is None else as_text(speaker, "a role").strip().lower()
    if written not in _ROLES:
        raise BadRecordError(
            f"{name} has the role {show(speaker)}. Use system, user, assistant or tool."
        )
    role = _ROLES[written]
    if role != "assistant" and not any(key in fields.values for key in _CONTENT_KEYS):
        raise BadRecordError(f"{name} has no 'content'. {fields.listing()}")
    content, calls = fields.first(*_CONTENT_KEYS)[1], None
    if written == _CALLER:
        content, calls = None, content
    elif content is None and isinstance(fields.values.get("content"), str):
        content = fields.values["content"]  # An answer may be started with a line break.
    elif role == "tool" and isinstance(content, Mapping) and "text" not in content:
        content = json.dumps(content, ensure_ascii=False, default=str)
    parts = content if isinstance(content, list | tuple) else [content]
    text = "\n".join(_part_text(part, name) for part in parts if part is not None)
    if calls is None and len(fields.values) == len(fields.used):
        return Message(role, text)
    details = _details(fields, calls, name)
    return ChatMessage.from_values({**details, "role": role, "content": text}).for_template()


def _details(fields: Fields, calls: Any, name: str) -> dict[str, Any]:
    calls = fields.first("tool_calls", "function_call")[1] if calls is None else calls
    details = fields.unused()
    if calls is not None and as_structure(calls) != []:
        details["tool_calls"] = _tool_calls(calls, name)
    return details


def _tool_calls(value: Any, name: str) -> list[dict[str, Any]]:
    calls = []
    for call in map(wrapped, as_objects(value) or [{}]):
        function = as_mapping(call["function"])
        if not (function and function.get("name")):
            raise BadRecordError(
                f"{name} should hold tool calls, each with a name and arguments, but has "
                f"{show(value)}."
            )
        arguments = function.get("arguments") or function.get("parameters")
        calls.append({**call, "function": {**function, "arguments": arguments}})
    return calls


def wrapped(function: Mapping[str, Any]) -> Mapping[str, Any]:
    return function if "function" in function else {"type": "function", "function": function}


def as_tools(value: Any) -> list[Mapping[str, Any]] | None:
    tools = as_objects(value)
    return tools if all(_TOOL_KEYS & tool.keys() for tool in tools or ()) else None


def as_objects(value: Any) -> list[Mapping[str, Any]] | None:
    items = as_structure(value)
    objects = [as_mapping(item) for item in (items if isinstance(items, list) else [items])]
    found = [item for item in objects if item is not None]
    return found if len(found) == len(objects) else None


def _part_text(part: Any, name: str) -> str:
    if isinstance(part, Mapping):
        fields = Fields(part)
        if (part := fields.values.get("text", fields.values.get("refusal"))) is None:
            kind = show(fields.values.get("type"))
            raise BadRecordError(f"{name} has a part of type {kind}. Only text can be read.")
    return as_text(part, name)
