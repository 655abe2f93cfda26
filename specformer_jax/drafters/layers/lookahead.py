"""Copies draft for a draft model (staged speculation: Spector and Re, arXiv:2308.04623).

A pass also reads what the engine would copy next. While the drafts agree with those guesses, their
logits are already there.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specformer_jax.drafters.base import DraftStep

GUESSES = 6


class Lookahead(NamedTuple):
    """Of one row."""

    # -1 past those that the latest pass read.
    guesses: Int[Array, " guesses+1"]
    # Before each of them, and after the last.
    logits: Float[Array, "guesses+1 columns"]
    # How many have come true.
    confirmed: Int[Array, ""]

    @classmethod
    def begin(cls, columns: int) -> Self:
        logits = jnp.zeros((GUESSES + 1, columns), jnp.float32)
        return cls(jnp.full(GUESSES + 1, -1, jnp.int32), logits, jnp.int32(0))

    def advanced(self, step: DraftStep) -> tuple[Self, Bool[Array, ""]]:
        """Past the previous draft, and whether that was the next guess."""
        was_guessed = self.guesses[self.confirmed] == step.previous[0]
        return self._replace(confirmed=self.confirmed + 1), was_guessed

    def guessed_anew(self, step: DraftStep) -> Self:
        """The logits are the caller's to fill."""
        guesses = jnp.append(step.guess(GUESSES)[0], -1)
        return self._replace(guesses=guesses, confirmed=jnp.int32(0))
