"""One prompt's conversation, with every assistant turn written anew."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest

from specformer_jax.distill.exchanges import Exchange, exchanges_of
from specformer_jax.distill.prompt_generators import PromptGenerator
from specformer_jax.distill.recording import HiddenStates, Recording, hidden_states_in
from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.engine import Engine
from specformer_jax.errors import SpecformerError
from specformer_jax.models.loader import ModelSource
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.prompt import ChatOptions, Message, Prompt
from specformer_jax.tokenizer.tokenizer import (
    MAX_CHARACTERS_PER_TOKEN,
    PromptTooLongError,
    Tokenizer,
)


@dataclass
class Transcript:
    tokens: list[int] = field(default_factory=list)
    is_answer: list[bool] = field(default_factory=list)
    hidden_states: HiddenStates | None = None

    def extend(self, tokens: list[int], *, is_answer: bool) -> None:
        self.tokens += tokens
        self.is_answer += [is_answer] * len(tokens)


@dataclass(frozen=True)
class AnsweredPrompt:
    """`is_whole` is false where the length ran out before the last user turn."""

    transcripts: list[Transcript]
    is_whole: bool = True


@dataclass(frozen=True)
class Answerer:
    model: ModelSource
    tokenizer: Tokenizer
    config: EngineConfig
    sampling: Sampling
    raw: bool
    # Takes the record's own answers in place of the model's.
    uses_stored: bool = False

    @cached_property
    def engine(self) -> Engine:
        """It reads the weights, so a prompt's length is checked without it."""
        return Engine(self.model.load(), self.tokenizer, self.config)

    @property
    def longest(self) -> int:
        return self.config.max_length or self.model.config.context

    @property
    def is_chat(self) -> bool:
        return self.tokenizer.has_template and not self.raw

    def converse(self, prompt: Prompt, number: int) -> PromptGenerator[AnsweredPrompt]:
        """One transcript, or one for each turn where the template rewrites the history.

        `number` is the prompt's place among all prompts, and gives it its seed.
        """
        first, exchanges = self._split(prompt)
        context = self._first_context(first)
        history, transcripts = list(exchanges[0].turns), [Transcript()]
        for place, (exchange, following) in enumerate(zip_longest(exchanges, exchanges[1:])):
            transcript = transcripts[-1]
            transcript.extend(context[len(transcript.tokens) :], is_answer=False)
            request = self._request(prompt, context, number)
            if self.uses_stored:
                answer = self._stored_answer(prompt, place, exchange, history)
                del answer[request.sampling.max_new_tokens :]
            else:
                answer = yield request
            transcript.extend(answer, is_answer=True)
            if isinstance(self.config.drafter, Recording):
                state = self.engine.drafter_state(transcript.tokens)
                transcript.hidden_states = hidden_states_in(state, len(transcript.tokens))
            if following is None:
                break
            has_call = following.turns[0].role == "assistant"
            turns = [*history, *([] if has_call else [self._as_message(answer)]), *following.turns]
            whole = Prompt(prompt.origin, messages=tuple(turns), options=following.options)
            try:
                context = self._next_context(whole, len(history), context, answer, has_call)
            except PromptTooLongError:
                return AnsweredPrompt(transcripts, is_whole=False)
            if len(context) >= self.longest:
                return AnsweredPrompt(transcripts, is_whole=False)
            history = turns
            if context[: len(transcript.tokens)] != transcript.tokens:
                transcripts.append(Transcript())
        return AnsweredPrompt(transcripts)

    def check(self, prompt: Prompt) -> None:
        """Raises what would stop the first answer."""
        self._request(prompt, self.first_tokens(prompt), 0)

    def first_tokens(self, prompt: Prompt) -> list[int]:
        return self._first_context(self._split(prompt)[0])

    def _first_context(self, first: Prompt) -> list[int]:
        try:
            return self.tokenizer.encode_prompt(first, self.raw, self.longest)
        except PromptTooLongError as error:
            can_grow = self.longest < self.model.config.context
            raise SpecformerError(
                f"{error} Shorten it, {'raise data.max_length, ' if can_grow else ''}or set "
                "data.skip_bad=true."
            ) from None

    def _split(self, prompt: Prompt) -> tuple[Prompt, list[Exchange]]:
        """The prompt of the first answer, and every exchange. Without a template there is one."""
        tokenizer = self.tokenizer
        if tokenizer.uses_template(prompt, self.raw):
            if not (exchanges := exchanges_of(prompt)):
                raise SpecformerError(f"{prompt.origin}: there is no user turn to answer. Add one.")
            first = exchanges[0]
            return Prompt(prompt.origin, messages=first.turns, options=first.options), exchanges
        parts = None if self.raw else tokenizer.split_templated(prompt)
        stored = Message("assistant", parts[1]) if parts and parts[1] else prompt.answer
        return prompt, [Exchange((), prompt.options, stored)]

    def _request(self, prompt: Prompt, context: list[int], number: int) -> Request:
        return self.engine.request(prompt.encoded_as(context), self.sampling, self.raw, number)

    def _stored_answer(
        self, prompt: Prompt, place: int, exchange: Exchange, history: list[Message]
    ) -> list[int]:
        """As the model would have had to write it, up to its end token."""
        stored, ends = exchange.stored, self.engine.model.config.end_tokens
        if isinstance(stored, Message) and (
            stored.content.strip() or "tool_calls" in stored.details
        ):
            try:
                text = self._as_written(stored, history, exchange.options)
                start = text[: self.longest * MAX_CHARACTERS_PER_TOKEN]
                stored = tuple(self.tokenizer.encode(start, add_special_tokens=False))
            except SpecformerError as error:
                raise SpecformerError(f"{prompt.origin}: {error}") from error
        if not isinstance(stored, tuple):
            raise SpecformerError(
                f"{prompt.origin}: user turn {place + 1} has no stored answer. Add one, or set "
                "data.answers=model or data.skip_bad=true."
            )
        tokens = [*stored, *ends[:1]]
        return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in ends), None)]

    def _as_written(self, stored: Message, history: list[Message], options: ChatOptions) -> str:
        if options.continue_final_message:
            return stored.content.rstrip()
        said, render = replace(stored, content=stored.content.strip()), self.tokenizer.render
        if not history:
            return said.content
        whole = render([*history, said], False, options)
        _, opened, rest = whole.partition(render(history, True, options))
        return rest if opened else said.content

    def _next_context(
        self, whole: Prompt, answered: int, context: list[int], answer: list[int], has_call: bool
    ) -> list[int]:
        """`answer` is to the first `answered` turns of `whole`, which `context` holds."""
        tokenizer, turns = self.tokenizer, whole.conversation
        tokens = tokenizer.encode_prompt(whole, limit=2 * self.longest)
        earlier = ChatOptions(whole.options.variables)
        before = tokenizer.render(turns[:answered], True, earlier) + turns[answered].content
        after = tokenizer.render(turns, True, whole.options)
        if has_call or not after.startswith(before):
            return tokens
        # The template closes the turn itself, as a rule with the end token that the model wrote.
        ended = answer[-1] in self.engine.model.config.end_tokens
        closing_and_turns = tokenizer.encode(after[len(before) :], add_special_tokens=False)
        return [*context, *(answer[:-1] if ended else answer), *closing_and_turns]

    def _as_message(self, answer: list[int]) -> Message:
        """Stripped, so that a template that trims its turns is not taken to rewrite them."""
        ends = self.engine.model.config.end_tokens
        text = self.tokenizer.decode(token for token in answer if token not in ends)
        return Message("assistant", text.strip())


def rewrites_history(tokenizer: Tokenizer) -> bool:
    """Whether the template shows an earlier answer otherwise than it was written."""
    question, answer = (
        Message("user", "Why?"),
        Message("assistant", "<think>\nHm.\n</think>\n\nSo."),
    )
    later = tokenizer.render([question, answer, question])
    return not later.startswith(tokenizer.render([question]) + answer.content)
