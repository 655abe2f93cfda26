"""Tells a text that already holds a model's chat template from one that only mentions it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from specformer_jax.errors import SpecformerError
from specformer_jax.files.text import shared_start
from specformer_jax.tokenizer.prompt import Message

_SYSTEM, _USER, _ANSWER = (
    Message(role, f"Probe{role}") for role in ("system", "user", "assistant")
)
_FIRST_MARK = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|\S+")


@dataclass(frozen=True)
class TurnMarks:
    """What a template writes around turns, found by rendering short conversations."""

    start_token: str
    openings: tuple[str, ...]
    # From the end of a user's words: when nothing follows, and up to a new or an earlier answer.
    user_end: str
    to_new_answer: str
    to_any_answer: str
    # From the end of an answer: its first mark, and up to the next user's words.
    answer_end: str
    to_user: str

    @classmethod
    def of(cls, render: Callable[[Sequence[Message], bool], str], start_token: str) -> Self | None:
        """None where there is no template, or it does not set turns apart."""

        def attempt(*turns: Message, opens_answer: bool = False) -> str:
            try:
                return render(turns, opens_answer)
            except SpecformerError:  # Some refuse a system turn, for one.
                return ""

        opening, _, to_new_answer = attempt(_USER, opens_answer=True).partition(_USER.content)
        earlier = attempt(_USER, _ANSWER, _USER).partition(_USER.content)[2]
        to_old_answer, _, rest = earlier.partition(_ANSWER.content)
        to_user = rest.partition(_USER.content)[0].strip()
        to_any_answer = shared_start(to_new_answer, to_old_answer).strip()
        if start_token in to_any_answer:  # SmolLM2 calls the mark of every turn its start token.
            start_token = ""
        starts = (opening, attempt(_SYSTEM, _USER).partition(_SYSTEM.content)[0])
        openings = tuple(filter(None, (_first_mark(s.removeprefix(start_token)) for s in starts)))
        if not (openings and to_any_answer and to_user):
            return None
        return cls(
            start_token if opening.startswith(start_token) else "",
            openings,
            attempt(_USER).partition(_USER.content)[2].strip(),
            to_new_answer,
            to_any_answer,
            _first_mark(to_user),
            to_user,
        )

    def split(self, text: str) -> tuple[str, str] | None:
        """The text up to where the model writes, and the finished answer cut from its end."""
        text = text.removeprefix(self.start_token)
        if not text.lstrip().startswith(self.openings):
            return None
        before, has_answer, rest = text.rpartition(self.to_any_answer)
        ends_with_user = not has_answer or self.to_user in rest
        if ends_with_user and self.user_end and text.rstrip().endswith(self.user_end):
            before, rest = text.rstrip().removesuffix(self.user_end), ""
        elif not has_answer:
            return None
        elif ends_with_user or self.answer_end not in rest:
            return self.start_token + text, ""
        gap = self.to_new_answer.removesuffix(self.to_new_answer.lstrip())
        prompt = self.start_token + before.removesuffix(gap) + self.to_new_answer
        answer = rest.partition(self.answer_end)[0]
        return prompt, answer.removeprefix(self.to_new_answer.partition(self.to_any_answer)[2])


def _first_mark(text: str) -> str:
    found = _FIRST_MARK.search(text)
    return found[0] if found else ""
