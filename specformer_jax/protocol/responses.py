"""A request in OpenAI's Responses API."""

import functools
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from specformer_jax.protocol.adapter import Adapter, function_tool, thinking_budget
from specformer_jax.protocol.errors import RequestError, within
from specformer_jax.protocol.messages import Json, ToolList
from specformer_jax.protocol.schema import Count
from specformer_jax.protocol.turns import Contents, Turns, result_text, text_of
from specformer_jax.protocol.unsupported import Unsupported
from specformer_jax.protocol.validation import Part

# Models know only functions, so a custom tool is one with this single argument.
CUSTOM_INPUT = "input"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
}


class _Named(Part):
    name: str
    namespace: str = ""

    @property
    def full_name(self) -> str:
        """The one that the model sees."""
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class _Grammar(Part):
    syntax: str = ""
    definition: str = ""


class Tool(_Named):
    type: Literal["function", "custom", "namespace"]
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: _Grammar = Field(default_factory=_Grammar)
    tools: ToolList = Field(default_factory=list)

    def as_chat(self) -> Json:
        if self.type == "function":
            return function_tool(self.full_name, self.description, self.parameters, self.strict)
        description = self.description
        if self.format.definition:
            description += f"\nThe {self.format.syntax} grammar of '{CUSTOM_INPUT}':\n"
            description += self.format.definition
        return function_tool(self.full_name, description, _CUSTOM_PARAMETERS, strict=False)


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant"]
    content: Contents


class _Reasoning(Part):
    content: Contents = Field(default_factory=list)
    summary: Contents = Field(default_factory=list)


class _Call(_Named):
    call_id: str
    arguments: str = ""
    input: str = ""


class _Result(Part):
    call_id: str
    output: Contents


class _Allowed(Part):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[_Named], Field(fail_fast=True)]


class _Effort(Part):
    effort: str | None = None


class _TextOptions(Part):
    format: Json = Field(default_factory=lambda: {"type": "text"})


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(Adapter):
    UNSUPPORTED: ClassVar = {
        "background": Unsupported((False,), "stream"),
        "conversation": Unsupported((), "input"),
        "previous_response_id": Unsupported((), "input"),
        "prompt": Unsupported((), "instructions"),
        "top_logprobs": Unsupported((0,)),
    }
    NAMES: ClassVar = {
        "messages": "input",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }

    input: Annotated[list[Json], Field(fail_fast=True), BeforeValidator(_as_items)] = Field(
        default_factory=list
    )
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: ToolList = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Effort = Field(default_factory=_Effort)
    text: _TextOptions = Field(default_factory=_TextOptions)
    include: Annotated[list[str], Field(fail_fast=True)] = Field(default_factory=list)
    # These two only come back in the reply, which says that nothing was stored.
    metadata: Json | None = None
    store: bool = False

    @functools.cached_property
    def offered(self) -> list[Tool]:
        """With the tools of each namespace in its place."""
        with within("tools"):
            return list(_tools(self.tools))

    def as_chat(self) -> Json:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include", "Only /v1/chat/completions has log probabilities.")
        turns, form = Turns(), self.text.format
        turns.add_text("system", self.instructions or "")
        for place, item in enumerate(self.input):
            with within(f"input[{place}]"):
                _add_item(turns, item)
        if form.get("type") == "json_schema":
            form = {"type": "json_schema", "json_schema": form}
        return {
            "messages": turns.as_messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [tool.as_chat() for tool in self.offered],
            "tool_choice": self._choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": form,
            "reasoning_effort": self.reasoning.effort,
            "thinking_token_budget": thinking_budget(self.max_output_tokens),
            "chat_template_kwargs": self.chat_template_kwargs,
        }

    def _choice(self) -> str | Json:
        if isinstance(choice := self.tool_choice, str):
            return choice
        with within("tool_choice"):
            if choice.get("type") == "allowed_tools":
                allowed = _Allowed.from_values(choice)
                tools = [{"name": tool.full_name} for tool in allowed.tools]
                allowed_tools = {"mode": allowed.mode, "tools": tools}
                return {"type": "allowed_tools", "allowed_tools": allowed_tools}
            _check_not_hosted(choice)
            return {"type": "function", "function": {"name": _Named.from_values(choice).full_name}}


def _tools(given: list[Json], namespace: str = "") -> Iterator[Tool]:
    for place, values in enumerate(given):
        with within(f"[{place}]"):
            _check_not_hosted(values)
            tool = Tool.from_values({**values, "namespace": namespace})
            if tool.type != "namespace":
                yield tool
                continue
            if namespace:
                raise RequestError("type", "A namespace cannot hold another.")
            with within("tools"):
                yield from _tools(tool.tools, tool.name)


def _check_not_hosted(tool: Json) -> None:
    kind = tool.get("type", "function")
    if kind not in ("function", "custom", "namespace"):
        advice = ' In Codex, set web_search = "disabled".' if kind == "web_search" else ""
        reason = f"This server has no built-in tools, such as {kind!r:.40}. Leave it out.{advice}"
        raise RequestError("type", reason, "unsupported_parameter")


def _add_item(turns: Turns, item: Json) -> None:
    match kind := item.get("type") or ("message" if "role" in item else "item_reference"):
        case "message":
            message = _Message.from_values(item)
            role = "system" if message.role == "developer" else message.role
            turns.add_text(role, text_of(message.content, "content"))
        case "reasoning":
            reasoning = _Reasoning.from_values(item)
            turns.add_thinking(text_of(reasoning.content or reasoning.summary, "content"))
        case "function_call" | "custom_tool_call":
            call = _Call.from_values(item)
            arguments = call.arguments if kind == "function_call" else {CUSTOM_INPUT: call.input}
            turns.add_call(call.call_id, call.full_name, arguments)
        case "function_call_output" | "custom_tool_call_output":
            result = _Result.from_values(item)
            turns.add_result(result.call_id, result_text(result.output))
        case _:
            raise RequestError(
                "type",
                f"{kind!r:.40} is not supported here. The server stores nothing and runs no "
                "tools, so send whole messages, reasoning, calls and their outputs.",
            )
