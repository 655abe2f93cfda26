"""The frozen parts of the target model that a trained drafter borrows."""

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree

from specformer_jax.models.compute import Compute
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.mesh import MODEL
from specformer_jax.ops.xla import Columns, Matrix


def replicate(model: TargetModel, tree: PyTree[np.ndarray]) -> PyTree[Array]:
    """Puts host arrays, equal on every host, on each of the model's devices."""
    everywhere = NamedSharding(model.mesh, P())
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, everywhere, lambda _: np.asarray(x)), tree
    )


def place_matrix(
    model: TargetModel, matrix: Float[np.ndarray, "out in"], compute: Compute, shards: int
) -> Matrix:
    """Split over the model axis where it divides, or a draft would cost each device all of it."""
    if shards == 1 or len(matrix) % shards:
        return compute.backend.pack_int8(replicate(model, matrix), compute.dtype)
    by_rows = NamedSharding(model.mesh, P(MODEL))
    parts = jax.make_array_from_callback(matrix.shape, by_rows, matrix.__getitem__)
    return Columns(compute.backend.pack_int8(parts, compute.dtype), MODEL)


def drafter_specs(variables: PyTree[Array]) -> PyTree[P]:
    def is_split(x: PyTree) -> bool:
        return isinstance(x, Columns)

    return jax.tree.map(
        lambda x: P(None, MODEL) if is_split(x) else P(), variables, is_leaf=is_split
    )


def frozen_embeddings(
    model: TargetModel, vocabulary: Int[np.ndarray, " columns"], compute: Compute, shards: int = 1
) -> dict[str, Array]:
    """`vocabulary` lists the tokens that the drafter's softmax covers, in rising order."""
    size = model.config.vocab_size
    columns = np.full(size, len(vocabulary), np.int32)
    columns[vocabulary] = np.arange(len(vocabulary))
    if len(vocabulary) == size and compute == model.compute:
        lm_head = model.params["lm_head"]["kernel"]
    else:
        lm_head = place_matrix(model, model.lm_head_rows(vocabulary), compute, shards)
    return {
        "embedding": model.params["embedding"],
        "norm": model.params["norm"]["scale"],
        "lm_head": lm_head,
        **replicate(model, {"tokens": vocabulary.astype(np.int32), "columns": columns}),
    }
