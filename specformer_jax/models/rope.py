"""The frequencies of rotary position embedding, and the ways to stretch them."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Float, Int

from specformer_jax.ops import Rotation, rotation_at

Frequencies = Float[np.ndarray, " half"]


@dataclass(frozen=True)
class LinearScaling:
    """Position interpolation. The other kinds exempt the short wavelengths from it."""

    factor: float

    def apply(self, frequencies: Frequencies) -> Frequencies:
        kept = np.clip(self._kept(frequencies), 0, 1)
        return frequencies * (kept + (1 - kept) / self.factor)

    def _kept(self, frequencies: Frequencies) -> Frequencies:
        """0 for a frequency that is slowed by `factor`, and 1 for one that is left as it is."""
        return np.zeros_like(frequencies)


@dataclass(frozen=True)
class Llama3Scaling(LinearScaling):
    low_freq_factor: float
    high_freq_factor: float
    original_context: int

    def _kept(self, frequencies: Frequencies) -> Frequencies:
        turns = self.original_context * frequencies / (2 * math.pi)
        return (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)


@dataclass(frozen=True)
class YarnScaling(LinearScaling):
    """Peng et al., arXiv:2309.00071. The betas are turns within the original context."""

    original_context: int
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True

    def _kept(self, frequencies: Frequencies) -> Frequencies:
        # The ramp is linear in the index, and the frequencies fall by one ratio from 1.
        ends = 2 * math.pi * np.array([self.beta_fast, self.beta_slow]) / self.original_context
        low, high = np.log(ends) / np.log(frequencies[1])
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * len(frequencies) - 1)
        return 1 - (np.arange(len(frequencies)) - low) / (high - low or 1e-3)


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    scaling: LinearScaling | None = None
    # The part of each head that turns. 0 is a layer without RoPE.
    fraction: float = 1.0
    attention_factor: float = 1.0
    # Whether that part is the fastest pairs of a whole head's RoPE, and not a RoPE of its own.
    is_proportional: bool = False

    def at(self, positions: Int[Array, "*tokens"], head_dim: int) -> Rotation:
        dim = head_dim if self.is_proportional else int(head_dim * self.fraction)
        frequencies = self.theta ** -(np.arange(0, dim, 2) / max(dim, 1))
        if self.scaling and dim:
            frequencies = self.scaling.apply(frequencies)
        if self.is_proportional:
            frequencies[int(head_dim * self.fraction) // 2 :] = 0
        cos, sin = rotation_at(positions, frequencies.astype(np.float32))
        return Rotation(cos * self.attention_factor, sin * self.attention_factor)
