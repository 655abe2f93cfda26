"""From a checkpoint's tensors to packed matrices on the devices."""

import functools

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, PyTree

from specformer_jax.models.checkpoint import Checkpoint
from specformer_jax.models.compute import Compute
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.weights import Weight, weight_table


def load_weights(
    checkpoint: Checkpoint, config: ModelConfig, compute: Compute, mesh: Mesh, in_int8: bool = False
) -> PyTree[Array]:
    """Reads only the shards that this host's devices hold, one weight at a time."""

    def load(weight: Weight) -> PyTree[Array]:
        shards = compute.shards if weight.split else 1
        shape = weight.stored_shape(shards)
        axis = 1 if weight.split == "in" else 0

        @functools.cache  # Once for all the devices of the data axis.
        def read(shard: int) -> np.ndarray:
            return weight.read_shard(checkpoint, shard, shards)

        def part(index: tuple[slice, ...] | None) -> np.ndarray:
            return read(((index and index[axis].start) or 0) * shards // shape[axis])

        array = jax.make_array_from_callback(shape, NamedSharding(mesh, weight.stored_spec), part)
        if not weight.is_kernel:
            return array
        pack = compute.backend.pack_int8 if in_int8 else compute.backend.pack
        matrix = pack(array, compute.dtype)
        if factors := load_factors(checkpoint, weight, shards, mesh):
            a, b = factors
            return compute.backend.add_low_rank(matrix, a, b, compute.dtype)
        return matrix

    return unflatten_dict({weight.path: load(weight) for weight in loading_order(config)}, sep="/")


def load_factors(
    checkpoint: Checkpoint, weight: Weight, shards: int, mesh: Mesh
) -> tuple[Array, ...]:
    """A LoRA's A and B, if the matrix has them. Both are sharded as the matrix is.

    So the factor that every shard needs whole is repeated along the rank.
    """
    parts = [f for shard in range(shards) if (f := weight.read_factors(checkpoint, shard, shards))]
    sharding = NamedSharding(mesh, weight.stored_spec)
    joined = (np.concatenate(x, axis=int(weight.split == "in")) for x in zip(*parts, strict=True))
    return tuple(jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in joined)


def loading_order(config: ModelConfig) -> list[Weight]:
    """A matrix is held up to three times as it loads, so the largest comes while there is room."""
    *others, lm_head = weight_table(config)
    return [lm_head, *others]
