"""What a client may ask, with OpenAI's defaults, and the engine's requests for it."""

import json
import secrets
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import BeforeValidator, Field

from specformer_jax.data.prompt import Message, Prompt
from specformer_jax.data.tokenizer import PromptTooLongError
from specformer_jax.engine.engine import Engine
from specformer_jax.engine.sequence import Request
from specformer_jax.errors import SpecformerError
from specformer_jax.sampling.params import Sampling
from specformer_jax.serve.errors import ApiError

MAX_CHOICES = 128
# Far above any real text. It lets a huge prompt be refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 32

# These cannot change an answer.
IGNORED = {
    "metadata",
    "model",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# These are not supported, but many clients always send them with a value that asks for nothing.
NEUTRAL: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0, 0.0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "presence_penalty": [0, 0.0],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
}

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: object) -> object:
    is_token_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_token_ids else _as_list(value)


def _as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class _Part(pydantic.BaseModel):
    """A null counts as absent."""

    model_config = pydantic.ConfigDict(strict=True, frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if value is not None}


class _StreamOptions(_Part):
    include_usage: bool = False


class _Text(_Part):
    type: Literal["text"]
    text: str


class _Message(_Part):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Text], Field(fail_fast=True), BeforeValidator(_as_parts)]
    tool_calls: Any = None
    function_call: Any = None


class Body(_Part):
    PROMPT_FIELD: ClassVar[str]

    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Share = 1.0
    # Other servers spell "no limit" -1.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: Share = 0.0
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = Field(
        default_factory=lambda: secrets.randbits(62)
    )
    stop: Annotated[
        list[Annotated[str, Field(max_length=256)]],
        Field(max_length=16, fail_fast=True),
        BeforeValidator(_as_list),
    ] = Field(default_factory=list)
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            values = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings="keys")
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON in UTF-8: {error}.") from None
        if not isinstance(values, dict):
            raise ApiError(400, "The body should be a JSON object.")
        for name, value in values.items():
            if name not in cls.model_fields and not _changes_nothing(name, value):
                raise _unsupported(name[:100])
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
            place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in fault["loc"])[1:]
            problem = "It should be an object" if fault["type"] == "model_type" else fault["msg"]
            raise ApiError(400, f"Invalid '{place}': {problem}.", str(fault["loc"][0])) from None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def requests(self, engine: Engine) -> list[Request]:
        """One for each choice. Choice `i` gets the seed `seed + i`."""
        prompts = self.prompts()
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(400, f"'n' times the number of prompts is over {MAX_CHOICES}.", "n")
        sampling = Sampling(
            self.max_completion_tokens or self.max_tokens or engine.longest,
            self.temperature,
            max(self.top_k, 0),
            self.top_p,
            self.min_p,
            self.repetition_penalty,
            self.seed,
            [stop for stop in self.stop if stop],
        )
        try:
            encoded = [self._encode(prompt, engine) for prompt in prompts]
            choices = (prompt for prompt in encoded for _ in range(self.n))
            return [engine.request(prompt, sampling, True, i) for i, prompt in enumerate(choices)]
        except SpecformerError as error:
            raise ApiError(400, str(error), self.PROMPT_FIELD) from None

    def _encode(self, prompt: Prompt, engine: Engine) -> Prompt:
        longest, turns = engine.longest, prompt.conversation
        fewest = len(turns) + sum(len(turn.content) for turn in turns) // MAX_CHARACTERS_PER_TOKEN
        if fewest < longest:
            try:
                ids = engine.tokenizer.encode_prompt(prompt, prompt.messages is None, longest)
                return replace(prompt, text=None, messages=None, input_ids=tuple(ids))
            except PromptTooLongError as error:
                fewest = error.tokens
        raise ApiError(
            400,
            f"The prompt has at least {fewest} tokens, and this server's maximum context length "
            f"is {longest}, the answer included. Shorten it.",
            self.PROMPT_FIELD,
            "context_length_exceeded",
        )


class ChatBody(Body):
    PROMPT_FIELD = "messages"

    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]

    def prompts(self) -> list[Prompt]:
        if any(message.tool_calls or message.function_call for message in self.messages):
            raise ApiError(400, "Tool calls in 'messages' are not supported.", "messages")
        if self.messages[-1].role != "user":
            raise ApiError(400, "The last of the 'messages' should be the user's.", "messages")
        turns = (
            Message(
                "system" if message.role == "developer" else message.role,
                "\n".join(part.text for part in message.content),
            )
            for message in self.messages
        )
        return [Prompt("Invalid 'messages'", messages=tuple(turns))]


class CompletionBody(Body):
    PROMPT_FIELD = "prompt"

    prompt: Annotated[
        list[str | TokenIds],
        Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True),
        BeforeValidator(_as_prompts),
    ]
    max_tokens: Count | None = 16

    def prompts(self) -> list[Prompt]:
        return [
            Prompt("Invalid 'prompt'", text=given)
            if isinstance(given, str)
            else Prompt("Invalid 'prompt'", input_ids=tuple(given))
            for given in self.prompt
        ]


def _changes_nothing(name: str, value: object) -> bool:
    # Types count: in a completion, `logprobs: 0` asks for something, and 0 equals False.
    is_neutral = any(type(value) is type(v) and value == v for v in NEUTRAL.get(name, ()))
    return value is None or name in IGNORED or is_neutral


def _unsupported(name: str) -> ApiError:
    other = f", or set it to {json.dumps(NEUTRAL[name][0])}" if name in NEUTRAL else ""
    message = f"'{name}' is not supported. Leave it out{other}."
    return ApiError(400, message, name, "unsupported_parameter")
