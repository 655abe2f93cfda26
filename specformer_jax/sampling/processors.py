"""Logits processors, which only some requests ask for. The others' programs have none."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import AttentionMetadata
from specformer_jax.sampling.params import MOST_BIASES

MASK_BITS = 32


class LogitsProcessors(NamedTuple):
    answer_start: Int[Array, "rows 1"]
    frequency_penalty: Float[Array, "rows 1"]
    presence_penalty: Float[Array, "rows 1"]
    # Unused places hold -1.
    biased_tokens: Int[Array, "rows biases"]
    bias: Float[Array, "rows biases"]
    scores_answer: Bool[Array, " rows"]
    scores_prompt: Bool[Array, " rows"]
    # For each position that is sampled, a bit for each token: whether it is allowed.
    masks: UInt32[Array, "tokens words"]

    @classmethod
    def none(cls, rows: int, tokens: int, vocab_size: int) -> "LogitsProcessors":
        """On the host, to be filled in."""
        return cls._make(
            [
                np.zeros((rows, 1), np.int32),
                *np.zeros((2, rows, 1), np.float32),
                np.full((rows, MOST_BIASES), -1, np.int32),
                np.zeros((rows, MOST_BIASES), np.float32),
                *np.zeros((2, rows), bool),
                np.full((tokens, -(-vocab_size // MASK_BITS)), 2**MASK_BITS - 1, np.uint32),
            ]
        )


def add_bias(logits: Logits, processors: LogitsProcessors, metadata: AttentionMetadata) -> Logits:
    def add(_: Array, values: Array) -> Array:
        column = metadata.for_each_token(processors.biased_tokens) - logits.tokens[0]
        where = jnp.arange(len(values))[:, None], jnp.where(column >= 0, column, values.shape[-1])
        return values.at[where].add(metadata.for_each_token(processors.bias), mode="drop")

    turns = processors.bias.any().astype(jnp.int32)  # A conditional would copy the logits.
    return replace(logits, values=lax.fori_loop(0, turns, add, logits.values))


def apply_masks(logits: Logits, masks: UInt32[Array, "tokens words"]) -> Logits:
    """A NaN stays one, for the sampler to report."""
    rows, columns = logits.values.shape
    bits = ((masks[..., None] >> jnp.arange(MASK_BITS, dtype=jnp.uint32)) & 1).reshape(rows, -1)
    if logits.axis:
        is_allowed = jnp.take(bits, logits.tokens, axis=1, mode="clip") == 1
    else:  # No gather, which is slow on a CPU.
        is_allowed = bits[:, :columns] == 1
    return replace(logits, values=logits.values + jnp.where(is_allowed, 0, -jnp.inf))
