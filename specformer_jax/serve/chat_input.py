"""A chat request's messages and tools, as the model's template reads them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from specformer_jax.errors import SpecformerError
from specformer_jax.serve.errors import ApiError, blaming
from specformer_jax.serve.validation import Part
from specformer_jax.tokenizer.prompt import ChatOptions, Message, Prompt
from specformer_jax.tokenizer.tokenizer import TOOL_CURE, Tokenizer
from specformer_jax.tokenizer.tool_calls import ToolChoice, parse_arguments

MOST_TOOLS = 128


def _as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class _Text(Part):
    type: Literal["text"]
    text: str


class _Called(Part):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called

    def for_template(self) -> dict[str, Any]:
        name, arguments = self.function.name, parse_arguments(self.function.arguments)
        function = {"name": name, "arguments": arguments}
        return {"id": self.id, "type": self.type, "function": function}


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Text], Field(fail_fast=True), BeforeValidator(_as_parts)] | None = None
    tool_calls: Annotated[list[_ToolCall], Field(fail_fast=True)] = Field(default_factory=list)
    tool_call_id: str = ""
    reasoning_content: str = ""
    function_call: Any = None

    def for_template(self) -> Message:
        details = {
            "tool_calls": [call.for_template() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content,
        }
        return Message(
            "system" if self.role == "developer" else self.role,
            "\n".join(part.text for part in self.content or ()),
            {name: value for name, value in details.items() if value},
        )


def _checked_message(message: _Message) -> _Message:
    if message.function_call:
        raise ValueError("'function_call' is not supported. Send 'tool_calls'")
    if message.content is None and message.role != "assistant":
        raise ValueError("It needs 'content'")
    return message


class _Name(Part):
    name: str


class _Tool(Part):
    type: Literal["function"]
    function: _Name


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """It stays as the client wrote it, since templates print its keys in their order."""
    _Tool.model_validate(tool)
    return tool


class ChatInput(Part):
    messages: Annotated[
        list[Annotated[_Message, AfterValidator(_checked_message)]],
        Field(min_length=1, fail_fast=True),
    ]
    tools: Annotated[
        list[Annotated[dict[str, Any], AfterValidator(_checked_tool)]], Field(max_length=MOST_TOOLS)
    ] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def as_prompt(self, tokenizer: Tokenizer) -> Prompt:
        turns = tuple(message.for_template() for message in self.messages)
        options = ChatOptions(
            self._variables, self.add_generation_prompt, self.continue_final_message
        )
        if any(turn.role == "tool" or "tool_calls" in turn.details for turn in turns):
            with blaming("messages"):
                if not tokenizer.template_for(options).reads("tool_calls"):
                    raise SpecformerError(
                        f"This model's chat template ignores tool calls. {TOOL_CURE}"
                    )
        name = self.tool_choice.function.name if isinstance(self.tool_choice, _Tool) else None
        is_required = self.tool_choice not in ("none", "auto")
        choice = ToolChoice(is_required, name, self.parallel_tool_calls)
        return Prompt("Invalid 'messages'", messages=turns, options=options, tool_choice=choice)

    def check_last_turn(self) -> None:
        role = self.messages[-1].role
        if self.continue_final_message and role != "assistant":
            raise ApiError(
                400,
                "'continue_final_message' needs the last message to be the assistant's.",
                "continue_final_message",
            )
        opens_answer = self.add_generation_prompt and not self.continue_final_message
        if opens_answer and role not in ("user", "tool"):
            raise ApiError(
                400,
                "The last of the 'messages' should be the user's or a tool's. To go on from the "
                "assistant's, set 'continue_final_message'.",
                "messages",
            )

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def _variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if effort := self.reasoning_effort:  # Most templates know only the switch.
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= self.chat_template_kwargs
        return {**variables, "tools": self.offered_tools} if self.offered_tools else variables
