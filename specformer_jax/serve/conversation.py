"""A chat request's messages and tools, as the model's template reads them."""

import contextlib
from dataclasses import replace
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import AfterValidator, BeforeValidator, Field

from specformer_jax.data.prompt import ChatOptions, Message, Prompt
from specformer_jax.data.tokenizer import Tokenizer
from specformer_jax.data.tool_calls import ToolFormat, Tools
from specformer_jax.sampling.answer_grammar import lenient
from specformer_jax.serve.errors import ApiError, blaming
from specformer_jax.serve.validation import Part

MOST_TOOLS = 128
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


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
        """Templates expect the arguments as an object, and OpenAI sends them as JSON text."""
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError):
                arguments = pydantic_core.from_json(arguments)
        function = {"name": self.function.name, "arguments": arguments}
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


class _Parameters(Part):
    """What is read here of a tool's schema. llguidance checks the rest, if it is enforced."""

    properties: dict[str, Any] = Field(default_factory=dict)
    required: list[str] = Field(default_factory=list)


class _Function(Part):
    name: Annotated[str, Field(pattern=r"^[^\s<>]{1,256}$")]
    parameters: _Parameters = _Parameters()
    strict: bool = False


class _Tool(Part):
    type: Literal["function"]
    function: _Function


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """It stays as the client wrote it, since templates print its keys in their order."""
    _Tool.model_validate(tool)
    return tool


class Conversation(Part):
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

    @property
    def is_strict(self) -> bool:
        return any(tool["function"].get("strict") for tool in self._offered)

    def as_prompt(self, tokenizer: Tokenizer) -> Prompt:
        turns = tuple(message.for_template() for message in self.messages)
        options = ChatOptions(
            self._variables, self.add_generation_prompt, self.continue_final_message
        )
        if any(turn.role == "tool" or "tool_calls" in turn.details for turn in turns):
            with blaming("messages"):
                if not tokenizer.template_for(options).reads("tool_calls"):
                    raise _no_tools("messages", "tool calls and their results")
        return Prompt("Invalid 'messages'", messages=turns, options=options)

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

    def callable_tools(self, tokenizer: Tokenizer) -> Tools | None:
        functions = [tool["function"] for tool in self._offered]
        schemas = {f["name"]: f.get("parameters") or _NO_PARAMETERS for f in functions}
        if len(schemas) < len(functions):
            raise ApiError(400, "Two of the 'tools' have one name. Rename one.", "tools")
        if is_named := isinstance(self.tool_choice, _Tool):
            name = self.tool_choice.function.name
            schemas = {name: schemas[name]} if name in schemas else {}
        is_required = is_named or self.tool_choice == "required"
        if is_required and not schemas:
            raise ApiError(400, "'tool_choice' asks for a tool that 'tools' lacks.", "tool_choice")
        if not schemas:
            return None
        if not is_required:  # A strict tool must not get the others refused.
            loose = (function["name"] for function in functions if not function.get("strict"))
            schemas |= {name: lenient(schemas[name]) for name in loose}
        is_parallel = self.parallel_tool_calls and not is_named
        return Tools(self._tool_format(tokenizer), schemas, is_required, is_parallel)

    @property
    def _offered(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def _variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if effort := self.reasoning_effort:  # Most templates know only the switch.
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= self.chat_template_kwargs
        return {**variables, "tools": self._offered} if self._offered else variables

    def _tool_format(self, tokenizer: Tokenizer) -> ToolFormat:
        prompt = self.as_prompt(tokenizer)
        without = replace(prompt.options, variables={**self._variables, "tools": None})
        with blaming("messages"):
            texts = {
                tokenizer.render(prompt.conversation, options=o) for o in (prompt.options, without)
            }
        if len(texts) == 1:
            raise _no_tools("tools", "tools")
        if form := tokenizer.template_for(prompt.options).tool_format:
            return form
        raise ApiError(
            400,
            "'tools' cannot be used: this model writes its calls in a form that the server does "
            "not read. It reads those of Qwen, SmolLM3 and Llama 3.",
            "tools",
        )


def _no_tools(param: str, what: str) -> ApiError:
    return ApiError(
        400,
        f"Invalid '{param}': this model's chat template ignores {what}. Leave them out, or serve "
        "a model that was trained for tools, such as SmolLM3 or Qwen3.",
        param,
    )
