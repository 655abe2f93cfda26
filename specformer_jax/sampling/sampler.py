"""From logits to a token, for each row by its own settings. Nothing here sorts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import Backend
from specformer_jax.ops.cpu import CpuBackend
from specformer_jax.sampling.noise import gumbel, noise_key
from specformer_jax.sampling.params import Sampling

Scores = Float[Array, "batch time columns"]
Level = Float[Array, "batch time 1"]

_COLDEST = 1e-20  # Dividing by less could overflow.
_NEVER = np.iinfo(np.int32).max


class RowSampling(NamedTuple):
    """Settings as data, so that changing one compiles nothing. Shaped to broadcast with scores."""

    seed: UInt32[Array, "batch 1 2"]
    temperature: Float[Array, "batch 1 1"]
    top_k: Float[Array, "batch 1 1"]
    top_p: Float[Array, "batch 1 1"]
    min_p: Float[Array, "batch 1 1"]
    repetition_penalty: Float[Array, "batch 1 1"]

    @classmethod
    def of(cls, rows: Sequence[Sampling]) -> "RowSampling":
        seeds = [divmod(int(row.seed) % 2**64, 2**32)[::-1] for row in rows]
        values = [
            (row.temperature, min(row.top_k, _NEVER), row.top_p, row.min_p, row.repetition_penalty)
            for row in rows
        ]
        columns = np.array(values, np.float32).T[..., None, None]
        return cls._make([np.array(seeds, np.uint32)[:, None], *columns])


def pick(
    logits: Logits,
    sampling: RowSampling,
    position: Int[Array, "batch time"],
    text: Int[Array, "batch capacity"],
    backend: Backend | None = None,
) -> Int[Array, "batch time"]:
    """The target model's token for each `position`, given the `text` before that position."""
    logits = replace(logits, values=_penalise(logits, sampling.repetition_penalty, position, text))
    if isinstance(backend, CpuBackend):
        return _sample_on_cpu(backend, logits, sampling, position)
    return lax.cond(
        (sampling.temperature > 0).any(),
        lambda: _sample(logits, sampling, position),
        lambda: logits.best(logits.values),
    )


def pick_draft(
    logits: Logits,
    sampling: RowSampling,
    position: Int[Array, " batch"],
    backend: Backend | None = None,
) -> Int[Array, " batch"]:
    """A guess at `pick`, with its temperature and noise. The filters apply where they are cheap."""
    if isinstance(backend, CpuBackend):
        logits = replace(logits, values=logits.values[:, None])
        return _sample_on_cpu(backend, logits, sampling, position[:, None])[:, 0]
    noise = gumbel(sampling.seed[:, 0], position, logits.tokens)
    return logits.best(logits.values + noise * sampling.temperature[:, 0])


def _penalise(
    logits: Logits,
    penalty: Float[Array, "batch 1 1"],
    position: Int[Array, "batch time"],
    text: Int[Array, "batch capacity"],
) -> Scores:
    batch, time, columns = logits.values.shape

    # One position a turn: the TPU compiler sorts a larger scatter, which is slow to compile.
    def lower_those_seen(t: Array, values: Scores) -> Scores:
        column, factor = text - logits.tokens[0], penalty[:, 0]
        seen = (jnp.arange(text.shape[1]) < position[:, t, None]) & (column >= 0)
        entries = values.at[jnp.arange(batch)[:, None], t, jnp.where(seen, column, columns)]
        old = entries.get(mode="clip")
        return entries.set(jnp.where(old < 0, old * factor, old / factor), mode="drop")

    # Unlike a conditional, a loop that is not entered leaves the logits where they are.
    return lax.fori_loop(0, (penalty != 1).any() * time, lower_those_seen, logits.values)


def _sample_on_cpu(
    backend: CpuBackend, logits: Logits, sampling: RowSampling, position: Array
) -> Int[Array, "batch time"]:
    filters = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
    settings = jnp.broadcast_to(jnp.concatenate(filters, axis=-1), (*position.shape, len(filters)))
    rows = (logits.values, settings, noise_key(sampling.seed, position))
    values, settings, keys = (x.reshape(position.size, -1) for x in rows)
    return backend.sample(values, logits.tokens, settings, keys)[0].reshape(position.shape)


def _sample(logits: Logits, sampling: RowSampling, position: Array) -> Int[Array, "batch time"]:
    """Every filter keeps the tokens above some level, so together they are one floor."""
    scaled = (logits.values - logits.max(logits.values)) / jnp.maximum(
        sampling.temperature, _COLDEST
    )
    noise = gumbel(sampling.seed, position, logits.tokens)
    noisy = jnp.where(sampling.temperature > 0, scaled + noise, scaled)
    no_floor = jnp.full((*position.shape, 1), -jnp.inf, jnp.float32)
    top_k_floor = lax.cond(
        (sampling.top_k > 0).any(),
        lambda: jnp.where(
            sampling.top_k > 0, _kth_largest(logits, scaled, sampling.top_k), no_floor
        ),
        lambda: no_floor,
    )
    floor = jnp.maximum(top_k_floor, jnp.log(sampling.min_p))
    floor = lax.cond(
        (sampling.top_p < 1).any(),
        lambda: _raise_to_top_p(logits, scaled, noisy, sampling.top_p, top_k_floor, floor),
        lambda: floor,
    )
    return logits.best(jnp.where(scaled >= floor, noisy, -jnp.inf))


def _kth_largest(logits: Logits, scaled: Scores, k: Float[Array, "batch 1 1"]) -> Level:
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
