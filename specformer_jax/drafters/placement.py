"""A drafter's weights on the target's devices."""

from collections.abc import Iterable

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, PyTree

from specformer_jax.models.checkpoint import Checkpoint
from specformer_jax.models.compute import Compute
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.mesh import MODEL
from specformer_jax.models.weights import Weight
from specformer_jax.ops.backend import Columns, Matrix


def distribute(tree: PyTree[np.ndarray], mesh: Mesh, spec: P) -> PyTree[Array]:
    """From arrays that every host has whole, each device takes its part."""
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )


def replicate(model: TargetModel, tree: PyTree[np.ndarray]) -> PyTree[Array]:
    return distribute(tree, model.mesh, P())


def place_matrix(
    model: TargetModel,
    matrix: Float[np.ndarray, "out in"],
    compute: Compute,
    shards: int,
    rounds: bool = True,
) -> Matrix:
    """Split over the model axis where it divides, or a draft would cost each device all of it."""
    pack = compute.backend.pack_int8 if rounds else compute.backend.pack
    if shards == 1 or len(matrix) % shards:
        return pack(replicate(model, matrix), compute.dtype)
    return Columns(pack(distribute(matrix, model.mesh, P(MODEL)), compute.dtype), MODEL)


def drafter_specs(variables: PyTree[Array]) -> PyTree[P]:
    def is_split(x: PyTree) -> bool:
        return isinstance(x, Columns)

    return jax.tree.map(
        lambda x: P(None, MODEL) if is_split(x) else P(), variables, is_leaf=is_split
    )


def place_weights(
    model: TargetModel, checkpoint: Checkpoint, weights: Iterable[Weight], compute: Compute
) -> PyTree[Array]:
    """Read one at a time. An LM head keeps only the tokens that `model` has."""

    def place(weight: Weight) -> PyTree[Array]:
        x = weight.read_shard(checkpoint, 0, 1)
        if not weight.is_kernel:
            return replicate(model, x)
        rows = slice(model.config.vocab_size if weight.path == "lm_head/kernel" else None)
        matrix = place_matrix(model, x[rows], compute, model.compute.shards)
        if factors := weight.read_factors(checkpoint, 0, 1):
            a, b = replicate(model, (factors.a, factors.b[rows]))
            return compute.backend.add_low_rank(matrix, a, b, compute.dtype)
        return matrix

    return unflatten_dict({weight.path: place(weight) for weight in weights}, sep="/")
