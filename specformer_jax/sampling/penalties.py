"""Penalties on the tokens of the text so far, which count the drafts before each position too."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specformer_jax.models.vocabulary import Logits

# The text is counted block by block, as far as the longest row goes.
SHORTEST_BLOCK, MAX_BLOCKS = 128, 64

Values = Float[Array, "positions columns"]


class DraftedText(NamedTuple):
    """Each row's first `length` tokens, and then its drafts."""

    tokens: Int[Array, "rows capacity"]
    length: Int[Array, " rows"]
    drafts: Int[Array, "rows k"]

    def at(
        self, row: Int[Array, "positions 1"], place: Int[Array, " places"]
    ) -> Int[Array, "positions places"]:
        past_end, drafts = place - self.length[row], jnp.pad(self.drafts, [(0, 0), (0, 1)])
        written = self.tokens.at[row, place].get(mode="clip")
        return jnp.where(past_end < 0, written, drafts.at[row, past_end].get(mode="clip"))


def count_tokens(
    logits: Logits,
    text: DraftedText,
    row: Int[Array, " positions"],
    end: Int[Array, " positions"],
    answer_start: Int[Array, "positions 1"] | int,
) -> Int[Array, "2 positions columns"]:
    """How often each column's token occurs before `end`: in the prompt, and in the answer."""
    positions, columns = logits.values.shape
    block = max(SHORTEST_BLOCK, text.tokens.shape[1] // MAX_BLOCKS)

    def add_block(number: Array, counts: Array) -> Array:
        place = number * block + jnp.arange(block)
        column = text.at(row[:, None], place) - logits.tokens[0]
        column = jnp.where((place < end[:, None]) & (column >= 0), column, columns)
        part = (place >= answer_start).astype(jnp.int32)
        return counts.at[part, jnp.arange(positions)[:, None], column].add(1, mode="drop")

    none = jnp.zeros((2, positions, columns), jnp.int32)
    return lax.fori_loop(0, -(-end.max() // block), add_block, none)


def lower_repeats(
    values: Values, counts: Int[Array, "2 positions columns"], penalty: Float[Array, "positions 1"]
) -> Values:
    """The repetition penalty, on the prompt's tokens and the answer's."""
    lowered = jnp.where(values < 0, values * penalty, values / penalty)
    return jnp.where(counts[0] + counts[1] > 0, lowered, values)


def penalise_draft(
    logits: Logits, penalty: Float[Array, "rows 1"], text: DraftedText, end: Int[Array, " rows"]
) -> Logits:
    """The repetition penalty for one position of each row."""

    def lower(_: Array, values: Values) -> Values:
        counts = count_tokens(logits, text, jnp.arange(len(end)), end, 0)
        return lower_repeats(values, counts, penalty)

    # Unlike a conditional, a loop that is not entered leaves the logits where they are.
    turns = (penalty != 1).any().astype(jnp.int32)
    return replace(logits, values=lax.fori_loop(0, turns, lower, logits.values))
