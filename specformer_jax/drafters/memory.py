"""Whether a drafter's weights fit beside the target's."""

import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import PyTree

from specformer_jax.errors import SpecformerError, setting
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.loader import ModelSource, TargetModel
from specformer_jax.models.memory import (
    BFLOAT16,
    FLOAT32,
    free_bytes,
    loaded_bytes,
    matrix_itemsize,
    weight_bytes,
)


def model_bytes(config: ModelConfig, target: ModelSource) -> int:
    """Of a draft model, on each of the target's devices."""
    return weight_bytes(config, target.compute.shards, matrix_itemsize(config, target.compute))


def head_bytes(params: PyTree[np.ndarray], target: ModelSource) -> int:
    """Likewise. Only its matrices are narrow, and split over the model axis."""
    return sum(
        x.size * BFLOAT16 // target.compute.shards if path[-1] == "kernel" else x.size * FLOAT32
        for path, x in flatten_dict(params).items()
    )


def check_fits_beside(target: ModelSource, what: str, needed: int) -> None:
    free = free_bytes(target.mesh)
    if not isinstance(target, TargetModel):  # Its weights are yet to be loaded.
        free -= loaded_bytes(target.config, target.compute)
    if needed > free:
        raise SpecformerError(
            f"{what} needs {needed / 1e9:.1f} GB a device, and {target.name} leaves "
            f"{max(free, 0) / 1e9:.1f} GB. Choose a smaller drafter, or set "
            f"{setting('head')} to lookup."
        )
