"""How a model's layers compute."""

from dataclasses import dataclass

import numpy as np
from jax.typing import DTypeLike

from specformer_jax.ops import Backend


@dataclass(frozen=True)
class Compute:
    """With `shards` above one, layers run inside `shard_map` on a part each."""

    backend: Backend
    # What the user asked for: float32 or bfloat16.
    precision: DTypeLike
    shards: int = 1

    @property
    def dtype(self) -> np.dtype:
        """Of activations and caches."""
        return self.backend.activation_dtype(self.precision)
