"""A drafter's weights on the target's devices."""

from collections.abc import Iterable

import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, PyTree

from specformer_jax.drafters.frozen_embeddings import place_matrix, replicate
from specformer_jax.models.compute import Compute
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.weights import Weight


def place_weights(
    model: TargetModel, weights: Iterable[tuple[Weight, np.ndarray]], compute: Compute
) -> PyTree[Array]:
    """Of a checkpoint, read one at a time."""
    shards = model.compute.shards
    placed = {
        weight.path: place_matrix(model, x, compute, shards)
        if weight.is_kernel
        else replicate(model, x)
        for weight, x in weights
    }
    return unflatten_dict(placed, sep="/")
