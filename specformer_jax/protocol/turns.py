"""A conversation that comes as items or blocks, as a chat's messages."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from specformer_jax.protocol.errors import RequestError
from specformer_jax.protocol.messages import Json, as_parts
from specformer_jax.protocol.validation import Part


class Content(Part):
    """A part of a message or of a tool's result."""

    type: str
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))
    # Of a tool that a search has found. Claude Code then offers it too.
    tool_name: str | None = None


Contents = Annotated[list[Content], Field(fail_fast=True), BeforeValidator(as_parts)]


def text_of(parts: list[Content], place: str) -> str:
    for part in parts:
        if part.text is None:
            raise RequestError(place, f"{part.type!r:.40} is not supported here. Send only text.")
    return "\n".join(part.text for part in parts if part.text)


def result_text(parts: list[Content]) -> str:
    return "\n".join(_in_words(part) if part.text is None else part.text for part in parts)


def _in_words(part: Content) -> str:
    """An agent cannot take back what a tool gave, so refusing an image would end its work."""
    if part.tool_name:
        return f"You can now call {part.tool_name}."
    return f"[{part.type}: left out, since you read only text]"


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    # Each with the id of its call.
    results: list[tuple[str, str]] = field(default_factory=list)


class Turns:
    """Gathers a conversation's pieces into the turns that chat templates take."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_text(self, role: str, text: str) -> None:
        if role == "system" and not text:
            return
        # Templates drop or refuse a later system turn, and at the top it would spoil the prefix.
        if role == "system" and self._turns and self._turns[-1].role != "system":
            role = "user"
        self._turn_of(role).texts.append(text)

    def add_thinking(self, text: str) -> None:
        self._turn_of("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn_of("assistant").calls.append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._turn_of("tool").results.append((call_id, text))

    def as_messages(self) -> list[Json]:
        messages: list[Json] = []
        places: dict[str, int] = {}
        for turn in self._turns:
            if turn.role == "tool":
                # Templates print no ids, so only their order pairs results with calls.
                results = sorted(turn.results, key=lambda one: places.get(one[0], len(places)))
                messages += [{"role": "tool", "tool_call_id": i, "content": x} for i, x in results]
                continue
            places = {call["id"]: place for place, call in enumerate(turn.calls)} or places
            message = {"role": turn.role, "content": "\n\n".join(filter(None, turn.texts))}
            thinking = "\n\n".join(filter(None, turn.thoughts))
            messages.append({**message, "reasoning_content": thinking, "tool_calls": turn.calls})
        return messages

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
