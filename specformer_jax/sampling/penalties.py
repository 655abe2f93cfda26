"""The repetition penalty, which counts the drafts before each position too."""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import AttentionMetadata


def penalise(
    logits: Logits,
    penalty: Float[Array, "rows 1"],
    text: Int[Array, "rows capacity"],
    metadata: AttentionMetadata,
) -> Logits:
    """`logits` are those of a flat batch. Each has read its row's `text` up to its own position."""
    columns = logits.values.shape[-1]

    # One position a turn: the TPU compiler sorts a larger scatter, which is slow to compile.
    def lower_those_seen(t: Array, values: Array) -> Array:
        column = text - logits.tokens[0]
        seen = (jnp.arange(text.shape[1]) <= metadata.start[:, None] + t) & (column >= 0)
        seen &= t < metadata.counts[:, None]
        entries = values.at[metadata.offsets[:, None] + t, jnp.where(seen, column, columns)]
        old = entries.get(mode="clip")
        return entries.set(jnp.where(old < 0, old * penalty, old / penalty), mode="drop")

    # Unlike a conditional, a loop that is not entered leaves the logits where they are.
    turns = (penalty != 1).any() * metadata.time
    return replace(logits, values=lax.fori_loop(0, turns, lower_those_seen, logits.values))
