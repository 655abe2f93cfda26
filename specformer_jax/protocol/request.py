"""What the engine is asked: token ids, and how to continue them."""

from collections import abc
from dataclasses import dataclass, field

from specformer_jax.sampling.grammar import Grammar
from specformer_jax.sampling.params import Sampling


@dataclass(frozen=True)
class Request:
    """A checked prompt. `sampling` holds its own seed, and a cap that fits the context."""

    index: int
    id: str | int
    prompt: abc.Sequence[int]
    sampling: Sampling
    grammar: Grammar | None = None
    logit_bias: abc.Mapping[int, float] = field(default_factory=dict)
    # Before so many tokens, neither an end token nor a stop string ends the answer.
    min_tokens: int = 0
    ignore_eos: bool = False
    # Whether the prompt's tokens get log probabilities too.
    scores_prompt: bool = False

    @property
    def limit(self) -> int:
        return len(self.prompt) + self.sampling.max_new_tokens
