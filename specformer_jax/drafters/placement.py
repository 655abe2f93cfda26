"""A drafter's weights on the target's devices."""

from collections.abc import Sequence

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
from specformer_jax.models.weight_loading import load_experts, load_packed_table, place_pieces
from specformer_jax.models.weights import Piece, Weight
from specformer_jax.ops.backend import Columns, Matrix, join
from specformer_jax.ops.quantized import Quantized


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


def place_quantized(model: TargetModel, pieces: Sequence[Piece], compute: Compute) -> Matrix:
    """`place_matrix` of pieces that lie side by side, of which some are quantised."""
    shards = model.compute.shards
    if shards == 1 or any(piece.shape[0] % shards for piece in pieces):
        return place_pieces(lambda _: pieces, None, compute, model.mesh)

    def by_columns(piece: Piece) -> Columns:
        size = piece.shape[0] // shards
        parts = [[_rows(piece, slice(i * size, (i + 1) * size))] for i in range(shards)]
        return Columns(place_pieces(parts.__getitem__, "out", compute, model.mesh), MODEL)

    return join([by_columns(piece) for piece in pieces])


def _rows(piece: Piece, rows: slice) -> Piece:
    return piece.rows(rows) if isinstance(piece, Quantized) else piece[rows]


def drafter_specs(variables: PyTree[Array]) -> PyTree[P]:
    def is_split(x: PyTree) -> bool:
        return isinstance(x, Columns)

    return jax.tree.map(
        lambda x: P(None, MODEL) if is_split(x) else P(), variables, is_leaf=is_split
    )


def place_weights(
    model: TargetModel, checkpoint: Checkpoint, weights: Sequence[Weight], compute: Compute
) -> PyTree[Array]:
    """Read one at a time. An LM head keeps only the tokens that `model` has."""
    vocab_size, shards = model.config.vocab_size, model.compute.shards
    embedding = next((weight for weight in weights if weight.is_table), None)
    table = embedding and load_packed_table(checkpoint, embedding, compute, model.mesh)

    def is_packed_table(weight: Weight) -> bool:
        if table is None or embedding is None or weight.tensors != embedding.tensors:
            return False
        return weight.is_table or (shards == 1 and weight.stored_shape(1)[0] <= vocab_size)

    def place(weight: Weight) -> PyTree[Array]:
        rows = slice(vocab_size if weight.is_lm_head else None)
        if is_packed_table(weight):
            matrix = table
        elif not weight.is_kernel:
            return replicate(model, weight.read_shard(checkpoint, 0, 1))
        elif weight.experts:  # Whole on every device.
            matrix = load_experts(checkpoint, weight, compute, model.mesh, in_int8=True)
        elif weight.is_quantized_in(checkpoint):
            pieces = [_rows(piece, rows) for piece in weight.read_pieces(checkpoint, 0, 1)]
            matrix = place_quantized(model, pieces, compute)
        else:
            matrix = place_matrix(model, weight.read_shard(checkpoint, 0, 1)[rows], compute, shards)
        if weight.is_kernel and (factors := weight.read_factors(checkpoint, 0, 1)):
            a, b = replicate(model, (factors.a, factors.b[rows]))
            return compute.backend.add_low_rank(matrix, a, b, compute.dtype)
        return matrix

    return unflatten_dict({weight.path: place(weight) for weight in weights}, sep="/")
