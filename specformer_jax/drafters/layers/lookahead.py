"""Lookup drafts for a draft model (staged speculation: Spector and Re, arXiv:2308.04623).

A pass also reads what the text suggests will follow. While the drafts agree with those guesses,
their logits are already there.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specformer_jax.drafters.base import DraftStep, Text
from specformer_jax.drafters.layers.matching import LONGEST_MATCH, Tail, followed_by, search

GUESSES = 6


class Lookahead(NamedTuple):
    """Of one row."""

    tail: Tail
    # -1 past those that the latest pass read.
    guesses: Int[Array, " guesses+1"]
    # Before each of them, and after the last.
    logits: Float[Array, "guesses+1 columns"]
    # How many have come true.
    confirmed: Int[Array, ""]

    @classmethod
    def begin(cls, text: Text, columns: int) -> Self:
        tail = text.tail(LONGEST_MATCH)
        logits = jnp.zeros((GUESSES + 1, columns), jnp.float32)
        return cls(tail, jnp.full(GUESSES + 1, -1, jnp.int32), logits, jnp.int32(0))

    def advanced(self, step: DraftStep) -> tuple[Self, Bool[Array, ""]]:
        """Past the previous draft, and whether that was the next guess."""
        tail = jnp.where(step.number > 0, followed_by(self.tail, step.previous), self.tail)
        was_guessed = self.guesses[self.confirmed] == step.previous[0]
        return self._replace(tail=tail, confirmed=self.confirmed + 1), was_guessed

    def guessed_anew(self, text: Text) -> Self:
        """Two guesses for each token of the best match. The logits are the caller's to fill."""
        tokens, end = text.tokens[0], text.length[0]
        [source], [length] = search(text.tokens, self.tail, text.length - 1)
        ahead = jnp.arange(GUESSES + 1)
        count = jnp.minimum(2 * length, end - source - 1).clip(max=GUESSES)
        guesses = jnp.where(ahead < count, tokens.at[source + 1 + ahead].get(mode="clip"), -1)
        return self._replace(guesses=guesses, confirmed=jnp.int32(0))
