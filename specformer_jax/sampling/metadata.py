"""Sampling settings as arrays, so that changing one compiles nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, UInt32

from specformer_jax.sampling.params import Sampling

_NEVER = np.iinfo(np.int32).max


class SamplingMetadata(NamedTuple):
    """Shaped to broadcast with logits."""

    seed: UInt32[Array, "rows 2"]
    temperature: Float[Array, "rows 1"]
    top_k: Float[Array, "rows 1"]
    top_p: Float[Array, "rows 1"]
    min_p: Float[Array, "rows 1"]
    repetition_penalty: Float[Array, "rows 1"]

    @classmethod
    def of(cls, rows: Sequence[Sampling]) -> "SamplingMetadata":
        seeds = [divmod(int(row.seed or 0) % 2**64, 2**32)[::-1] for row in rows]
        values = [
            (row.temperature, min(row.top_k, _NEVER), row.top_p, row.min_p, row.repetition_penalty)
            for row in rows
        ]
        return cls._make([np.array(seeds, np.uint32), *np.array(values, np.float32).T[..., None]])
