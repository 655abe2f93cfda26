"""The frozen parts of the target model that a trained drafter borrows."""

from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Array, Int

from specformer_jax.drafters.placement import place_matrix, replicate
from specformer_jax.models.compute import Compute
from specformer_jax.models.layers.basic import as_table
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.weight_loading import load_weights
from specformer_jax.models.weights import embedding_weight, weight_table
from specformer_jax.ops.backend import Matrix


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
    rows = copies.get("lm_head")
    differs = rows is not None and not np.array_equal(rows, model.lm_head_rows(vocabulary))
    lm_head = None if differs or len(vocabulary) < size else _shared_lm_head(model, compute)
    if lm_head is None:
        rows = model.lm_head_rows(vocabulary) if rows is None else rows
        lm_head = place_matrix(model, rows, compute, shards)
    return {
        "embedding": _embedding(model, compute, copies.get("embedding")),
        "norm": model.params["norm"]["scale"],
        "lm_head": lm_head,
        **replicate(model, {"tokens": vocabulary.astype(np.int32), "columns": columns}),
    }


def _embedding(model: TargetModel, compute: Compute, copy: np.ndarray | None) -> Matrix:
    own, weight = model.params["embedding"], embedding_weight(model.config)
    if copy is not None:
        is_quantized = weight.is_quantized_in(model.checkpoint)
        table = as_table(copy)
        if is_quantized or not np.array_equal(table, weight.read_shard(model.checkpoint, 0, 1)):
            return replicate(model, table)
    if isinstance(own, jax.Array) or _reads_same_layouts(model, compute):
        return own
    loaded = load_weights(model.checkpoint, model.config, compute, model.mesh, only=[weight])
    return loaded["embedding"]


def _shared_lm_head(model: TargetModel, compute: Compute) -> Matrix | None:
    """A drafter's rounding would make a quantised one no smaller."""
    own = model.params["lm_head"]["kernel"]
    if compute == model.compute:
        return own
    if model.compute.shards > 1 or not _reads_same_layouts(model, compute):
        return None
    is_quantized = weight_table(model.config)[-1].is_quantized_in(model.checkpoint)
    return own if is_quantized else compute.backend.int8_copy_of(own)


def _reads_same_layouts(model: TargetModel, compute: Compute) -> bool:
    """Not so in training on a CPU, where the target runs in the kernels and the head in XLA."""
    return type(compute.backend) is type(model.compute.backend)
