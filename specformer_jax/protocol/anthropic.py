"""A request in Anthropic's Messages API."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from specformer_jax.protocol.adapter import Adapter, function_tool, thinking_budget
from specformer_jax.protocol.errors import RequestError, within
from specformer_jax.protocol.messages import Json, ToolList, as_parts
from specformer_jax.protocol.schema import Count, Stops
from specformer_jax.protocol.turns import Content, Contents, Turns, result_text, text_of
from specformer_jax.protocol.unsupported import Unsupported
from specformer_jax.protocol.validation import Part

# Claude Code begins its system prompt with such a block, which differs from request to request.
_BILLING_BLOCK = "x-anthropic-billing-header:"


class _Message(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Json], Field(fail_fast=True), BeforeValidator(as_parts)]


class _Thought(Part):
    thinking: str = ""


class _ToolUse(Part):
    id: str
    name: str
    input: Json


class _ToolResult(Part):
    tool_use_id: str
    content: Contents = Field(default_factory=list)
    is_error: bool = False


class _Tool(Part):
    name: str
    description: str = ""
    input_schema: Json
    strict: bool = False


class _ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _Thinking(Part):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class _Format(Part):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(Part):
    effort: str | None = None
    format: _Format | None = None


class MessagesBody(Adapter):
    UNSUPPORTED: ClassVar = {
        "compaction": Unsupported(),
        "container": Unsupported(),
        "mcp_servers": Unsupported(([],), "tools"),
        "thread": Unsupported((), "messages"),
    }
    NAMES: ClassVar = {
        "continue_final_message": "messages",
        "reasoning_effort": "output_config.effort",
        "response_format": "output_config.format",
    }

    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    system: Contents = Field(default_factory=list)
    max_tokens: Count | None = None
    stop_sequences: Stops | None = None
    tools: ToolList = Field(default_factory=list)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _Thinking = Field(default_factory=_Thinking)
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    # Where older clients put `output_config.format`.
    output_format: _Format | None = None

    def as_chat(self) -> Json:
        messages, thinks = self._turns().as_messages(), self.thinking.type != "disabled"
        last, response_format = messages[-1] if messages else {}, None
        if form := self.output_config.format or self.output_format:
            response_format = {"type": "json_schema", "json_schema": {"schema": form.definition}}
        return {
            "messages": messages,
            "continue_final_message": last.get("role") == "assistant" and not last["tool_calls"],
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [_tool(values, place) for place, values in enumerate(self.tools)],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": response_format,
            "reasoning_effort": self.output_config.effort if thinks else None,
            "thinking_token_budget": thinking_budget(self.max_tokens, self.thinking.budget_tokens),
            "chat_template_kwargs": {"enable_thinking": thinks, **self.chat_template_kwargs},
        }

    def _turns(self) -> Turns:
        turns = Turns()
        for part in self.system:
            if not (text := text_of([part], "system")).startswith(_BILLING_BLOCK):
                turns.add_text("system", text)
        for place, message in enumerate(self.messages):
            for index, block in enumerate(message.content):
                with within(f"messages[{place}].content[{index}]"):
                    _add_block(turns, message.role, block)
        return turns


def _tool(values: Json, place: int) -> Json:
    with within(f"tools[{place}]"):
        if (kind := values.get("type") or "custom") != "custom":
            reason = f"This server has no built-in tools, such as {kind!r:.40}. Leave it out."
            raise RequestError("type", reason)
        tool = _Tool.from_values(values)
    return function_tool(tool.name, tool.description, tool.input_schema, tool.strict)


def _add_block(turns: Turns, role: str, block: Json) -> None:
    match role, block.get("type"):
        case "assistant", "thinking" | "redacted_thinking":
            turns.add_thinking(_Thought.from_values(block).thinking)
        case "assistant", "tool_use":
            call = _ToolUse.from_values(block)
            turns.add_call(call.id, call.name, call.input)
        case "user", "tool_result":
            result = _ToolResult.from_values(block)
            text = result_text(result.content)
            turns.add_result(result.tool_use_id, f"Error: {text}" if result.is_error else text)
        case _:
            turns.add_text(role, text_of([Content.from_values(block)], "type"))
