"""How a model's layers compute."""

from dataclasses import dataclass

import numpy as np
from jax.typing import DTypeLike

from specformer_jax.models.config import ModelConfig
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

    def copies_lm_head(self, config: ModelConfig) -> bool:
        """Of an LM head that is not quantised. A cap can make unequal logits equal."""
        is_whole = self.shards == 1
        return is_whole and not config.logit_cap and self.backend.copies_lm_head(config.width)
