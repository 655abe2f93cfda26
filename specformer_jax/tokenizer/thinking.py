"""Whether an answer begins with the model's thinking."""

import enum
import itertools
from collections.abc import Sequence

from specformer_jax.errors import SpecformerError
from specformer_jax.tokenizer.prompt import Prompt
from specformer_jax.tokenizer.tokenizer import Tokenizer

OPENING, CLOSING = "<think>", "</think>"


class Thinking(enum.Enum):
    # The model never thinks, or its prompt has closed the thinking.
    NONE = enum.auto()
    OPTIONAL = enum.auto()
    # The prompt has opened it.
    BEGUN = enum.auto()

    @staticmethod
    def after(prompt: Sequence[int], tokenizer: Tokenizer) -> "Thinking":
        if not tokenizer.template_has(CLOSING) and not tokenizer.template_has(OPENING):
            return Thinking.NONE
        special = tokenizer.special_tokens
        last_turn = itertools.takewhile(lambda token: token not in special, reversed(prompt))
        text = tokenizer.decode(reversed(list(last_turn)))
        if text.rfind(OPENING) > text.rfind(CLOSING):
            return Thinking.BEGUN
        return Thinking.NONE if CLOSING in text else Thinking.OPTIONAL


def check_only_thinking_is_begun(prompt: Prompt) -> None:
    """A grammar starts where the answer does, so it cannot go on from a part of one."""
    begun = prompt.conversation[-1].content if prompt.options.continue_final_message else ""
    is_thinking = begun.lstrip().startswith(OPENING) and CLOSING not in begun
    if not is_thinking and begun.rpartition(CLOSING)[2].strip():
        raise SpecformerError(
            "A schema or a forced call cannot continue a started answer. Leave the start out."
        )
