"""From logits to a token, for each row by its own settings."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import Backend
from specformer_jax.sampling.filters import filter_floor
from specformer_jax.sampling.metadata import SamplingMetadata
from specformer_jax.sampling.noise import gumbel, noise_key

# About how far a drafter's logits lie from the target's. A draft that leads by much more is safe.
LOGIT_ERROR = 0.5
# In place of a token, where a logit is NaN or overflows. sample.h has it too.
NOT_FINITE = -2
_COLDEST = 1e-20  # Dividing by less could overflow.


class Draft(NamedTuple):
    token: Int[Array, " rows"]
    # The chance that the target picks it too, if it picked the drafts before it.
    confidence: Float[Array, " rows"]


@jax.named_scope("sample")
def sample(
    logits: Logits,
    sampling: SamplingMetadata,
    position: Int[Array, " rows"],
    backend: Backend,
    used: Int[Array, ""] | None = None,
) -> Int[Array, " rows"]:
    """The token at each `position`. Past the first `used` rows it may be any."""
    if kernel := backend.fused_sampler:
        return kernel(*_kernel_inputs(logits, sampling, position), used)[0]
    token = lax.cond(
        (sampling.temperature > 0).any(),
        lambda: _filter_and_draw(logits, sampling, position),
        lambda: logits.best(logits.values),
    )
    return jnp.where(logits.sum(~(logits.values < jnp.inf))[:, 0] > 0, NOT_FINITE, token)


def sample_draft(
    logits: Logits,
    sampling: SamplingMetadata,
    position: Int[Array, " rows"],
    backend: Backend,
    filters: bool = False,
    error: float = LOGIT_ERROR,
) -> Draft:
    """A guess at `sample`, with the same noise. Unasked, filters apply only where they are free.

    The confidence is the draft's probability after that noise, so a lucky draw counts as sure.
    """
    if kernel := backend.fused_sampler:
        return Draft(*kernel(*_kernel_inputs(logits, sampling, position), softness=error))
    noisy = logits.values + gumbel(sampling.seed, position, logits.tokens) * sampling.temperature
    token = sample(logits, sampling, position, backend) if filters else logits.best(noisy)
    best = logits.max(jnp.where(logits.tokens == token[:, None], noisy, -jnp.inf))
    rivals = jnp.where(noisy <= best, jnp.exp((noisy - best) / error), 0)
    return Draft(token, 1 / logits.sum(rivals)[:, 0])


def _kernel_inputs(
    logits: Logits, sampling: SamplingMetadata, position: Int[Array, " rows"]
) -> tuple[Array, Array, Array, Array]:
    settings = jnp.hstack([sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p])
    return logits.values, logits.tokens, settings, noise_key(sampling.seed, position)


def _filter_and_draw(
    logits: Logits, sampling: SamplingMetadata, position: Int[Array, " rows"]
) -> Int[Array, " rows"]:
    temperature = sampling.temperature
    scaled = (logits.values - logits.max(logits.values)) / jnp.maximum(temperature, _COLDEST)
    noise = gumbel(sampling.seed, position, logits.tokens)
    noisy = jnp.where(temperature > 0, scaled + noise, scaled)
    floor = filter_floor(logits, scaled, noisy, sampling)
    return logits.best(jnp.where(scaled >= floor, noisy, -jnp.inf))
