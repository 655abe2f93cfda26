"""The one schema of a request: OpenAI's, with vLLM's additions.

A server's body, a line of a batch file and a record are all checked by it, and become `Prompt`s.
What a request leaves out stays unset, for the defaults of whoever runs it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from specformer_jax.protocol.errors import RequestError
from specformer_jax.protocol.messages import (
    ChatMessage,
    Json,
    Prediction,
    ToolList,
    ToolSelection,
    tool_name,
)
from specformer_jax.protocol.unsupported import UNSUPPORTED, Unsupported, check_neutral
from specformer_jax.protocol.validation import Part, TokenIds
from specformer_jax.sampling.params import MAX_BIASES, MAX_LOGPROBS
from specformer_jax.tokenizer.json_schema import Schema
from specformer_jax.tokenizer.lark import lenient
from specformer_jax.tokenizer.prompt import ChatOptions, Prompt
from specformer_jax.tokenizer.tool_calls import ToolChoice

MAX_CHOICES = 128
# Fields that `Sampling` has under the same name and meaning.
_AS_IN_SAMPLING = {
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "min_tokens",
    "ignore_eos",
}

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Biases = dict[Annotated[int, Field(ge=0, strict=False)], Annotated[float, Field(ge=-100, le=100)]]
Stops = Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=16, fail_fast=True)]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: object) -> object:
    is_token_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_token_ids else _as_list(value)


class _JsonSchema(Part):
    definition: Json = Field(alias="schema")
    strict: bool = True


class _ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    # Where llama.cpp's clients put the schema of a `json_object`.
    definition: Json | None = Field(None, alias="schema")

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("It needs 'json_schema', with a 'schema' in it")
        return self

    @property
    def enforced(self) -> Schema | None:
        if self.type == "text":
            return None
        if self.json_schema is None:
            return self.definition or {"type": "object"}
        schema = self.json_schema.definition
        return schema if self.json_schema.strict else lenient(schema)


class SamplingFields(Part, extra="allow"):
    """What any request may set."""

    UNSUPPORTED: ClassVar[Mapping[str, Unsupported]] = UNSUPPORTED

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    # Other servers write -1 for "no limit", and for "no seed".
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Annotated[Biases, Field(max_length=MAX_BIASES)] | None = None
    stop: Annotated[Stops, BeforeValidator(_as_list)] | None = None
    max_new_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    ignore_eos: bool | None = None
    # A count, as for completions, or true beside `top_logprobs`, as for chats.
    logprobs: bool | TopCount = False
    top_logprobs: TopCount = 0
    response_format: _ResponseFormat | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    prompt_cache_key: Annotated[str, Field(max_length=1024)] | None = None
    prediction: Prediction | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_whole_numbers(cls, values: Any) -> Any:
        """JSON has one type of number, and some clients write 40 as 40.0."""
        floats = ((name, x) for name, x in values.items() if isinstance(x, float))
        return {**values, **{name: int(x) for name, x in floats if x.is_integer()}}

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED:
                check_neutral(name, value, self.UNSUPPORTED[name])
        if self.top_logprobs and self.logprobs is not True:
            raise RequestError("top_logprobs", "It needs 'logprobs'. Set that to true.")
        if self.cap is not None and (self.min_tokens or 0) > self.cap:
            raise RequestError("min_tokens", "It is greater than 'max_tokens'. Lower it.")
        return self

    @property
    def cap(self) -> int | None:
        return self.max_new_tokens or self.max_completion_tokens or self.max_tokens

    @property
    def sampling(self) -> dict[str, Any]:
        """The fields of `Sampling` that it sets, but for the seed and the cap."""
        values = {name: x for name, x in vars(self).items() if name in _AS_IN_SAMPLING}
        if self.top_k is not None:
            values["top_k"] = max(self.top_k, 0)
        if self.stop:
            values["stop"] = [stop for stop in self.stop if stop] or None
        if self.prediction:
            values["prediction"] = self.prediction.text
        if self.logprobs is not False:
            values["logprobs"] = self.top_logprobs if self.logprobs is True else self.logprobs
        values = {name: value for name, value in values.items() if value is not None}
        if self.response_format:  # Plain text outranks a default schema too.
            values["json_schema"] = self.response_format.enforced
        return values

    def prompt_with(self, origin: str, **content: Any) -> Prompt:
        """`content` is the rest of a `Prompt`, such as its `text`."""
        return Prompt(
            origin,
            **content,
            seed=None if self.seed == -1 else self.seed,
            max_new_tokens=None if self.cap is None else max(self.cap, 1),
            sampling=self.sampling,
            cache_salt=self.cache_salt,
            prompt_cache_key=self.prompt_cache_key or None,
        )


class ChatFields(SamplingFields):
    """What a request may set if it goes through the chat template."""

    UNSUPPORTED = {**UNSUPPORTED, "add_special_tokens": Unsupported((False,))}  # noqa: RUF012

    tools: ToolList = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ToolSelection = "auto"
    parallel_tool_calls: bool = True
    documents: Annotated[list[Json], Field(fail_fast=True)] | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    # As in vLLM, -1 is no limit.
    thinking_token_budget: Annotated[int, Field(ge=-1)] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _lift_flags(cls, values: Any) -> Any:
        """TRL keeps these two among the template's variables."""
        if not isinstance(variables := values.get("chat_template_kwargs"), dict):
            return values
        values, variables = dict(values), dict(variables)
        for name in ("add_generation_prompt", "continue_final_message"):
            inner = variables.pop(name, None)
            if inner is not None and values.get(name) is None:
                values[name] = inner
        return {**values, "chat_template_kwargs": variables}

    @property
    def sampling(self) -> dict[str, Any]:
        values = super().sampling
        if (budget := self.thinking_token_budget) is not None:
            values["thinking_token_budget"] = None if budget == -1 else budget
        return values

    @property
    def options(self) -> ChatOptions:
        variables: Json = {}
        if effort := self.reasoning_effort:  # Most templates know only the switch.
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= {name: x for name, x in self.chat_template_kwargs.items() if x is not None}
        if tools := self._offered_tools():
            variables["tools"] = tools
        if self.documents:
            variables["documents"] = self.documents
        return ChatOptions(variables, self.add_generation_prompt, self.continue_final_message)

    def prompt_with(self, origin: str, **content: Any) -> Prompt:
        choice = self._choice()
        return super().prompt_with(origin, **content, options=self.options, tool_choice=choice)

    def _offered_tools(self) -> list[Json]:
        """The model is not shown a tool that it may not call."""
        if isinstance(self.tool_choice, str):
            return [] if self.tool_choice == "none" else self.tools
        if self.tool_choice.allowed_tools is None:
            return self.tools
        allowed = set(map(tool_name, self.tool_choice.allowed_tools.tools))
        if not allowed <= set(map(tool_name, self.tools)):
            raise RequestError("tool_choice", "It allows a tool that 'tools' lacks. Add it there.")
        return [tool for tool in self.tools if tool_name(tool) in allowed]

    def _choice(self) -> ToolChoice:
        choice, name = self.tool_choice, None
        if isinstance(choice, str):
            is_required = choice == "required"
        elif choice.allowed_tools:
            is_required = choice.allowed_tools.mode == "required"
        else:
            is_required, name = True, choice.function.name if choice.function else None
        return ToolChoice(is_required, name, self.parallel_tool_calls)


class _StreamOptions(Part):
    include_usage: bool = False


class Body(SamplingFields):
    """A whole request to a server."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)
    # Any name is accepted.
    model: Any = None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def _prompt(self, **content: Any) -> Prompt:
        unknown = tuple(name for name in self.model_extra or () if name not in self.UNSUPPORTED)
        return self.prompt_with("The request", **content, unused_fields=unknown)


class ChatBody(Body, ChatFields):
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]

    def prompts(self) -> list[Prompt]:
        if self.continue_final_message and self.messages[-1].role != "assistant":
            reason = "It needs the last message to be the assistant's."
            raise RequestError("continue_final_message", reason)
        return [self._prompt(messages=tuple(turn.for_template() for turn in self.messages))]


class CompletionBody(Body):
    prompt: Annotated[
        list[str | TokenIds],
        Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True),
        BeforeValidator(_as_prompts),
    ]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    echo: bool = False

    @property
    def sampling(self) -> dict[str, Any]:
        values = super().sampling
        if self.echo and "logprobs" in values:
            values["prompt_logprobs"] = values["logprobs"]
        return values

    def prompts(self) -> list[Prompt]:
        if self.cap == 0 and not self.echo:
            raise RequestError("max_tokens", "It may be 0 only if 'echo' is true. Raise it.")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise RequestError(
                "n",
                f"A request may ask for at most {MAX_CHOICES} choices across all its prompts. "
                "Lower 'n', or send fewer prompts.",
            )
        shared = self._prompt(raw=True)
        return [
            replace(shared, text=given)
            if isinstance(given, str)
            else replace(shared, input_ids=tuple(given))
            for given in self.prompt
        ]
