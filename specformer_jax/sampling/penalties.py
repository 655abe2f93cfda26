"""Penalties on the tokens of the text so far, which count the drafts before each position too.

`logits` are those of a flat batch. Each has read its row's `text` up to its own position. The text
is a function, so that a batch without penalties does not pay for putting it together.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import AttentionMetadata
from specformer_jax.sampling.processors import LogitsProcessors

# A scatter has a static width, so there is one for texts of up to each of these lengths.
WIDTHS = (1024, 8192)

Text = Callable[[], Int[Array, "rows capacity"]]
Values = Float[Array, "tokens columns"]
# For each place in the text, its token's entry in the logits. Out of bounds where it has none.
Entries = tuple[Int[Array, "rows 1"], Int[Array, "rows capacity"]]


def penalise(
    logits: Logits,
    penalty: Float[Array, "rows 1"],
    text: Text,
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
    text: Text,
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
    text: Text,
    first: Int[Array, "rows 1"] | int,
    metadata: AttentionMetadata,
) -> Logits:
    # One position a turn: the TPU compiler sorts a larger scatter, which is slow to compile.
    def turn(width: int, t: Array, values: Values) -> Values:
        place, column = jnp.arange(width), text()[:, :width] - logits.tokens[0]
        seen = (first <= place) & (place <= metadata.start[:, None] + t) & (column >= 0)
        seen &= t < metadata.counts[:, None]
        entries = metadata.offsets[:, None] + t, jnp.where(seen, column, values.shape[-1])
        return lower(values, entries)

    capacity, values = jax.eval_shape(text).shape[1], logits.values
    widths = [*(width for width in WIDTHS if 2 * width <= capacity), capacity]
    chosen = (jnp.array(widths[:-1], jnp.int32) <= metadata.index.max()).sum()
    for number, width in enumerate(widths):
        # Unlike a conditional, a loop that is not entered leaves the logits where they are.
        turns = (applies & (chosen == number)) * metadata.time
        values = lax.fori_loop(0, turns, partial(turn, width), values)
    return replace(logits, values=values)
