"""One prompt's conversation, with every assistant turn written anew."""

from dataclasses import dataclass, field, replace

from specformer_jax.data.prompt import Message, Prompt
from specformer_jax.distill.prompt_generators import PromptGenerator
from specformer_jax.engine.engine import Engine
from specformer_jax.engine.sequence import Request
from specformer_jax.errors import SpecformerError
from specformer_jax.sampling.params import Sampling


@dataclass
class Transcript:
    tokens: list[int] = field(default_factory=list)
    is_answer: list[bool] = field(default_factory=list)

    def extend(self, tokens: list[int], *, is_answer: bool) -> None:
        self.tokens += tokens
        self.is_answer += [is_answer] * len(tokens)


@dataclass(frozen=True)
class Conversation:
    """`is_whole` is false where the length ran out before the last user turn."""

    transcripts: list[Transcript]
    is_whole: bool = True


@dataclass(frozen=True)
class Answerer:
    engine: Engine
    sampling: Sampling
    raw: bool
    # Takes the record's own answers in place of the model's.
    uses_stored: bool = False

    @property
    def longest(self) -> int:
        return self.engine.longest

    @property
    def is_chat(self) -> bool:
        return self.engine.tokenizer.has_template and not self.raw

    def converse(self, prompt: Prompt, number: int) -> PromptGenerator[Conversation]:
        """One transcript, or one for each turn where the template rewrites the history.

        `number` is the prompt's place among all prompts, and gives it its seed.
        """
        first, later = self._split(prompt)
        context = self.first_tokens(first)
        history, transcripts = list(first.conversation), [Transcript()]
        for place, turns in enumerate((*later, ())):
            transcript = transcripts[-1]
            transcript.extend(context[len(transcript.tokens) :], is_answer=False)
            request = self._request(prompt, context, number)
            if self.uses_stored:
                answer = self._stored_answer(prompt, place, history)
                del answer[request.sampling.max_new_tokens :]
            else:
                answer = yield request
            transcript.extend(answer, is_answer=True)
            if not turns:
                break
            try:
                context = self._next_context(history, context, answer, turns)
            except SpecformerError as error:
                raise SpecformerError(f"{prompt.origin}: {error}") from None
            if len(context) >= self.longest:
                return Conversation(transcripts, is_whole=False)
            history += [self._as_message(answer), *turns]
            if context[: len(transcript.tokens)] != transcript.tokens:
                transcripts.append(Transcript())
        return Conversation(transcripts)

    def first_tokens(self, prompt: Prompt) -> list[int]:
        """What the model reads before its first answer."""
        tokens = self.engine.tokenizer.encode_prompt(self._split(prompt)[0], self.raw)
        if len(tokens) >= self.longest:
            can_grow = self.longest < self.engine.model.config.context
            raise SpecformerError(
                f"{prompt.origin}: the prompt has {len(tokens)} tokens, which leaves no room for "
                f"an answer within {self.longest}. Shorten it, "
                f"{'raise data.max_length, ' if can_grow else ''}or set data.skip_bad=true."
            )
        return tokens

    def _split(self, prompt: Prompt) -> tuple[Prompt, list[tuple[Message, ...]]]:
        """The prompt up to its first user turn, and the turns that lead to each later answer."""
        if prompt.input_ids is not None or not self.is_chat:
            return prompt, []
        script = prompt.script
        ends = [index + 1 for index, turn in enumerate(script) if turn.role == "user"]
        first, *later = (script[start:end] for start, end in zip([0, *ends], ends, strict=False))
        return Prompt(prompt.origin, messages=first), later

    def _request(self, prompt: Prompt, context: list[int], number: int) -> Request:
        ready = replace(prompt, text=None, messages=None, input_ids=tuple(context))
        return self.engine.request(ready, self.sampling, self.raw, number)

    def _stored_answer(self, prompt: Prompt, place: int, history: list[Message]) -> list[int]:
        """As the model would have had to write it, up to its end token."""
        tokenizer, ends = self.engine.tokenizer, self.engine.model.config.end_tokens
        if not (text := _stored_answers(prompt).get(place, "").strip()):
            raise SpecformerError(
                f"{prompt.origin}: user turn {place + 1} has no stored answer. Add one, or set "
                "data.answers=model or data.skip_bad=true."
            )
        if self.is_chat and history:
            whole = tokenizer.render([*history, Message("assistant", text)], False)
            _, opened, rest = whole.partition(tokenizer.render(history))
            text = rest if opened else text
        tokens = [*tokenizer.encode(text, add_special_tokens=False), *ends[:1]]
        return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in ends), None)]

    def _next_context(
        self,
        history: list[Message],
        context: list[int],
        answer: list[int],
        turns: tuple[Message, ...],
    ) -> list[int]:
        tokenizer, said = self.engine.tokenizer, self._as_message(answer)
        before = tokenizer.render(history) + said.content
        after = tokenizer.render([*history, said, *turns])
        if not after.startswith(before):
            return tokenizer.encode(after, add_special_tokens=False)
        # The template closes the turn itself, as a rule with the end token that the model wrote.
        ended = answer[-1] in self.engine.model.config.end_tokens
        closing_and_turns = tokenizer.encode(after[len(before) :], add_special_tokens=False)
        return [*context, *(answer[:-1] if ended else answer), *closing_and_turns]

    def _as_message(self, answer: list[int]) -> Message:
        """Stripped, so that a template that trims its turns is not taken to rewrite them."""
        ends = self.engine.model.config.end_tokens
        text = self.engine.tokenizer.decode(token for token in answer if token not in ends)
        return Message("assistant", text.strip())


def _stored_answers(prompt: Prompt) -> dict[int, str]:
    """By the place of the user turn that each answers."""
    answers: dict[int, str] = {}
    place = -1
    for turn in prompt.conversation:
        if turn.role == "user":
            place += 1
        elif turn.role == "assistant":
            answers.setdefault(place, turn.content)
    return {**answers, max(place, 0): prompt.stored_answer or ""}
