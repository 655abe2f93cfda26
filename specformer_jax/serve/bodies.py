"""What a client may ask, with OpenAI's defaults, and the engine's requests for it."""

import secrets
from dataclasses import replace
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, Field

from specformer_jax.datasets.fields import BadRecordError
from specformer_jax.datasets.response_format import response_schema
from specformer_jax.engine.engine import Engine
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.answer_grammar import answer_grammar
from specformer_jax.sampling.grammar import Grammar
from specformer_jax.sampling.params import MOST_BIASES, MOST_LOGPROBS, Sampling
from specformer_jax.serve.chat_input import ChatInput
from specformer_jax.serve.errors import ApiError, blaming
from specformer_jax.serve.validation import Part, TokenIds
from specformer_jax.tokenizer.prompt import Prompt
from specformer_jax.tokenizer.thinking import Thinking, check_only_thinking_is_begun
from specformer_jax.tokenizer.tokenizer import MAX_CHARACTERS_PER_TOKEN, PromptTooLongError
from specformer_jax.tokenizer.tool_calls import Schema, Tools, check_choice

MAX_CHOICES = 128

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: object) -> object:
    is_token_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_token_ids else _as_list(value)


def _false_as_none(value: object) -> object:
    return None if value is False else value


class _StreamOptions(Part):
    include_usage: bool = False


class Prepared(NamedTuple):
    """One request for each choice, and what reading their answers takes."""

    requests: list[Request]
    tools: Tools | None = None
    thinking: Thinking = Thinking.NONE


class Body(Part):
    PROMPT_FIELD: ClassVar[str]

    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Share = 1.0
    # Other servers spell "no limit" -1.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: Share = 0.0
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[
            Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
        ],
        Field(max_length=MOST_BIASES),
    ] = Field(default_factory=dict)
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
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    response_format: dict[str, Any] | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @property
    def cap(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def _schema(self) -> Schema | None:
        try:
            return response_schema(self.response_format)
        except BadRecordError as error:
            raise ApiError(400, str(error), "response_format") from None

    def prepare(self, engine: Engine) -> Prepared:
        raise NotImplementedError

    def _requests(
        self, engine: Engine, prompts: list[Prompt], logprobs: int | None
    ) -> list[Request]:
        """Choice `i` gets the seed `seed + i`."""
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(400, f"'n' times the number of prompts is over {MAX_CHOICES}.", "n")
        if self.cap is not None and self.min_tokens > self.cap:
            raise ApiError(400, "'min_tokens' is over 'max_tokens'. Lower it.", "min_tokens")
        bias = {int(token): value for token, value in self.logit_bias.items()}
        check_token_ids(list(bias), engine, "logit_bias")
        sampling = Sampling(
            max_new_tokens=engine.longest if self.cap is None else max(self.cap, 1),
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            stop=[stop for stop in self.stop if stop],
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logprobs=logprobs,
            logit_bias=bias,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
        )
        with blaming(self.PROMPT_FIELD):
            encoded = [self._encode(prompt, engine) for prompt in prompts]
            choices = (prompt for prompt in encoded for _ in range(self.n))
            rows = [engine.request(prompt, sampling, True, i) for i, prompt in enumerate(choices)]
        return [replace(row, cache_salt=self.cache_salt) for row in rows]

    def _grammar(
        self, engine: Engine, thinking: Thinking, tools: Tools | None = None
    ) -> Grammar | None:
        schema, grammar = self._schema, None
        if schema is not None:
            with blaming("response_format"):  # Alone first, so that the right one is blamed.
                grammar = answer_grammar(engine.grammars, thinking, schema)
        if tools and (tools.is_required or tools.strict or schema is not None):
            with blaming("tools"):
                grammar = answer_grammar(engine.grammars, thinking, schema, tools)
        return grammar

    def _encode(self, prompt: Prompt, engine: Engine) -> Prompt:
        longest, turns = engine.longest, prompt.conversation
        fewest = len(turns) + sum(len(turn.content) for turn in turns) // MAX_CHARACTERS_PER_TOKEN
        if fewest < longest:
            try:
                ids = engine.tokenizer.encode_prompt(prompt, prompt.messages is None, longest)
                return prompt.encoded_as(ids)
            except PromptTooLongError as error:
                fewest = error.tokens
        raise ApiError(  # LiteLLM knows this error by its words.
            400,
            f"The prompt has at least {fewest} tokens, and this model's maximum context length is "
            f"{longest} tokens, the answer included. Shorten it.",
            self.PROMPT_FIELD,
            "context_length_exceeded",
        )


class ChatBody(Body, ChatInput):
    PROMPT_FIELD = "messages"

    logprobs: bool = False
    top_logprobs: TopCount = 0

    def prepare(self, engine: Engine) -> Prepared:
        self.check_last_turn()
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        prompt, tools = self.as_prompt(engine.tokenizer), None
        with blaming("tool_choice"):
            check_choice(self.offered_tools, prompt.tool_choice)
        rows = self._requests(engine, [prompt], self.top_logprobs if self.logprobs else None)
        if self.offered_tools:
            with blaming("tools"):
                tools = engine.tokenizer.callable_tools(prompt)
        if self._schema is not None or prompt.tool_choice.is_required:
            with blaming("continue_final_message"):
                check_only_thinking_is_begun(prompt)
        thinking = Thinking.after(rows[0].prompt, engine.tokenizer)
        grammar = self._grammar(engine, thinking, tools)
        return Prepared([replace(row, grammar=grammar) for row in rows], tools, thinking)


class CompletionBody(Body):
    PROMPT_FIELD = "prompt"

    prompt: Annotated[
        list[str | TokenIds],
        Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True),
        BeforeValidator(_as_prompts),
    ]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    logprobs: Annotated[TopCount | None, BeforeValidator(_false_as_none)] = None
    echo: bool = False

    def prepare(self, engine: Engine) -> Prepared:
        if self.cap == 0 and not self.echo:
            raise ApiError(400, "'max_tokens' may be 0 only with 'echo'.", "max_tokens")
        prompts = [
            Prompt("Invalid 'prompt'", text=given)
            if isinstance(given, str)
            else Prompt("Invalid 'prompt'", input_ids=tuple(given))
            for given in self.prompt
        ]
        scores_prompt = self.echo and self.logprobs is not None
        rows = self._requests(engine, prompts, self.logprobs)
        rows = [replace(row, scores_prompt=scores_prompt) for row in rows]
        if self._schema is not None:
            thinking = [Thinking.after(row.prompt, engine.tokenizer) for row in rows[:: self.n]]
            grammars = {state: self._grammar(engine, state) for state in set(thinking)}
            rows = [replace(row, grammar=grammars[thinking[row.index // self.n]]) for row in rows]
        return Prepared(rows)


def check_token_ids(tokens: list[int], engine: Engine, param: str) -> None:
    if (highest := max(tokens, default=0)) >= (size := engine.model.config.vocab_size):
        message = f"Invalid '{param}': token {highest} is beyond the vocabulary of {size}."
        raise ApiError(400, message, param)
