"""Penalties on the tokens of the text so far, which count the drafts before each position too.

`logits` are those of a flat batch. Each has read its row's `text` up to its own position.
"""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import AttentionMetadata
from specformer_jax.sampling.processors import LogitsProcessors

Values = Float[Array, "tokens columns"]
# For each place in the text, its token's entry in the logits. Out of bounds where it has none.
Entries = tuple[Int[Array, "rows 1"], Int[Array, "rows capacity"]]


def penalise(
    logits: Logits,
    penalty: Float[Array, "rows 1"],
    text: Int[Array, "rows capacity"],
    metadata: AttentionMetadata,
) -> Logits:
    """The repetition penalty, on the prompt's tokens and the answer's."""

    def lower(values: Values, seen: Entries) -> Values:
        old = values.at[seen].get(mode="clip")
        return values.at[seen].set(jnp.where(old < 0, old * penalty, old / penalty), mode="drop")

    return _lower_those_seen(lower, (penalty != 1).any(), logits, text, 0, metadata)


def penalise_answer(
    logits: Logits,
    processors: LogitsProcessors,
    text: Int[Array, "rows capacity"],
    metadata: AttentionMetadata,
) -> Logits:
    """The presence penalty once for each token of the answer, and the frequency one each time."""
    presence, frequency = processors.presence_penalty, processors.frequency_penalty

    def lower(values: Values, seen: Entries) -> Values:
        values = values.at[seen].set(values.at[seen].get(mode="clip") - presence, mode="drop")
        return values.at[seen].subtract(frequency, mode="drop")

    applies = presence.any() | frequency.any()
    return _lower_those_seen(lower, applies, logits, text, processors.answer_start, metadata)


def _lower_those_seen(
    lower: Callable[[Values, Entries], Values],
    applies: Bool[Array, ""],
    logits: Logits,
    text: Int[Array, "rows capacity"],
    first: Int[Array, "rows 1"] | int,
    metadata: AttentionMetadata,
) -> Logits:
    place, column = jnp.arange(text.shape[1]), text - logits.tokens[0]

    # One position a turn: the TPU compiler sorts a larger scatter, which is slow to compile.
    def turn(t: Array, values: Values) -> Values:
        seen = (first <= place) & (place <= metadata.start[:, None] + t) & (column >= 0)
        seen &= t < metadata.counts[:, None]
        entries = metadata.offsets[:, None] + t, jnp.where(seen, column, values.shape[-1])
        return lower(values, entries)

    # Unlike a conditional, a loop that is not entered leaves the logits where they are.
    return replace(logits, values=lax.fori_loop(0, applies * metadata.time, turn, logits.values))
