"""The model's own log probabilities: before any bias, penalty, mask or temperature."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specformer_jax.models.vocabulary import Logits
from specformer_jax.sampling.params import MAX_LOGPROBS


class Logprobs(NamedTuple):
    """A token, and after it the likeliest tokens in its place."""

    tokens: Int[Array, "*positions 1+top"]
    values: Float[Array, "*positions 1+top"]

    @classmethod
    def blank(cls, positions: int) -> "Logprobs":
        shape = positions, 1 + MAX_LOGPROBS
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))


def logprobs_of(tokens: Int[Array, " positions"], logits: Logits) -> Logprobs:
    best, top = logits.top(MAX_LOGPROBS)
    own = logits.max(jnp.where(logits.tokens == tokens[:, None], logits.values, -jnp.inf))
    own = own - logits.max(logits.values) + top[:, :1]
    # Clients compare the two to learn whether a token was the likeliest, so they must be equal.
    is_listed = best == tokens[:, None]
    listed = jnp.where(is_listed, top, 0).sum(axis=1, keepdims=True)
    own = jnp.where(is_listed.any(axis=1, keepdims=True), listed, own)
    return Logprobs(jnp.hstack([tokens[:, None], best]), jnp.hstack([own, top]))
