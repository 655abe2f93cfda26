"""The frozen parts of the target model that a trained drafter borrows."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree

from specformer_jax.models.compute import Compute
from specformer_jax.models.layers.basic import as_table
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
    by_rows = NamedSharding(model.mesh, P(MODEL))
    parts = jax.make_array_from_callback(matrix.shape, by_rows, matrix.__getitem__)
    return Columns(pack(parts, compute.dtype), MODEL)


def drafter_specs(variables: PyTree[Array]) -> PyTree[P]:
    def is_split(x: PyTree) -> bool:
        return isinstance(x, Columns)

    return jax.tree.map(
        lambda x: P(None, MODEL) if is_split(x) else P(), variables, is_leaf=is_split
    )


def frozen_embeddings(
    model: TargetModel,
    vocabulary: Int[np.ndarray, " columns"],
    compute: Compute,
    shards: int = 1,
    copies: Mapping[str, np.ndarray] | None = None,
) -> dict[str, Array]:
    """`vocabulary` lists the tokens that the drafter's softmax covers, in rising order.

    A public head may bring `copies` of the embedding and the LM head. They take memory only where
    they differ from the model's, as those of a fine-tune's base do.
    """
    size, copies = model.config.vocab_size, copies or {}
    columns = np.full(size, len(vocabulary), np.int32)
    columns[vocabulary] = np.arange(len(vocabulary))
    embedding, lm_head = model.params["embedding"], model.params["lm_head"]["kernel"]
    if "embedding" in copies:
        table = as_table(copies["embedding"])
        embedding = embedding if np.array_equal(table, embedding) else replicate(model, table)
    rows = copies.get("lm_head")
    differs = rows is not None and not np.array_equal(rows, model.lm_head_rows(vocabulary))
    if differs or len(vocabulary) < size or compute != model.compute:
        rows = model.lm_head_rows(vocabulary) if rows is None else rows
        lm_head = place_matrix(model, rows, compute, shards)
    return {
        "embedding": embedding,
        "norm": model.params["norm"]["scale"],
        "lm_head": lm_head,
        **replicate(model, {"tokens": vocabulary.astype(np.int32), "columns": columns}),
    }
