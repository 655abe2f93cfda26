"""Top-k, top-p and min-p, with no sort. Each keeps the tokens above some level."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from specformer_jax.models.vocabulary import Logits
from specformer_jax.sampling.metadata import SamplingMetadata

Scores = Float[Array, "rows columns"]
Level = Float[Array, "rows 1"]


def filter_floor(
    logits: Logits, scaled: Scores, noisy: Scores, sampling: SamplingMetadata
) -> Level:
    """A level of `scaled`, whose best is zero, over which the `noisy` best passes every filter."""
    no_floor = jnp.full((len(scaled), 1), -jnp.inf, jnp.float32)
    top_k_floor = lax.cond(
        (sampling.top_k > 0).any(),
        lambda: jnp.where(
            sampling.top_k > 0, _kth_largest(logits, scaled, sampling.top_k), no_floor
        ),
        lambda: no_floor,
    )
    floor = jnp.maximum(top_k_floor, jnp.log(sampling.min_p))
    return lax.cond(
        (sampling.top_p < 1).any(),
        lambda: _raise_to_top_p(logits, scaled, noisy, sampling.top_p, top_k_floor, floor),
        lambda: floor,
    )


def _kth_largest(logits: Logits, scaled: Scores, k: Level) -> Level:
    """Of values that are at most zero. Their magnitudes order like their bits, so bisect those."""
    magnitude = lax.bitcast_convert_type(jnp.abs(scaled), jnp.int32)

    def try_bit(i: Array, found: Array) -> Array:
        trial = found | (1 << (30 - i))
        return jnp.where(logits.sum((magnitude < trial).astype(jnp.int32)) < k, trial, found)

    found = lax.fori_loop(0, 31, try_bit, jnp.zeros_like(magnitude[..., :1]))
    infinity = np.float32(np.inf).view(np.int32)
    return -lax.bitcast_convert_type(jnp.minimum(found, infinity), jnp.float32)


def _raise_to_top_p(
    logits: Logits, scaled: Scores, noisy: Scores, top_p: Array, top_k_floor: Level, floor: Level
) -> Level:
    """A floor over which the noisy winner is in the nucleus.

    A winner outside it rules out itself and all below. That takes a round or two, where finding
    the nucleus's exact edge would take a sort.
    """
    mass = jnp.where(scaled >= top_k_floor, jnp.exp(scaled), 0)
    budget = top_p * logits.sum(mass)

    def test_winner(carry: tuple[Level, Array]) -> tuple[Level, Array]:
        floor, _ = carry
        allowed = jnp.where(scaled >= floor, noisy, -jnp.inf)
        level = logits.max(jnp.where(allowed == logits.max(allowed), scaled, -jnp.inf))
        likelier = logits.sum(jnp.where(scaled > level, mass, 0))
        outside = (likelier >= budget) & (likelier > 0) & (top_p < 1)
        return jnp.where(outside, jnp.nextafter(level, 0), floor), outside.any()

    return lax.while_loop(lambda carry: carry[1], test_winner, (floor, jnp.array(True)))[0]
