"""The frequencies of rotary position embedding, and the ways to stretch them."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Float, Int

from specformer_jax.ops import Rotation, rotation_at


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int

    def apply(self, frequencies: Float[np.ndarray, " half"]) -> Float[np.ndarray, " half"]:
        """Slows the long wavelengths by `factor`, keeps the short ones, and blends between."""
        turns = self.original_context * frequencies / (2 * math.pi)
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        kept = np.clip(kept, 0, 1)
        return frequencies * (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    scaling: Llama3Scaling | None = None

    def at(self, positions: Int[Array, "*tokens"], head_dim: int) -> Rotation:
        frequencies = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        if self.scaling:
            frequencies = self.scaling.apply(frequencies)
        return rotation_at(positions, frequencies.astype(np.float32))
