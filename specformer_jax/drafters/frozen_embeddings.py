"""The frozen parts of the target model that a trained drafter borrows."""

from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Array, Int

from specformer_jax.drafters.placement import place_matrix, replicate
from specformer_jax.models.compute import Compute
from specformer_jax.models.layers.basic import as_table
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.weight_loading import embedding_weight, load_packed_table
from specformer_jax.models.weights import weight_table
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
    lm_head, rows = model.params["lm_head"]["kernel"], copies.get("lm_head")
    differs = rows is not None and not np.array_equal(rows, model.lm_head_rows(vocabulary))
    if differs or len(vocabulary) < size or not _can_share_lm_head(model, compute):
        rows = model.lm_head_rows(vocabulary) if rows is None else rows
        lm_head = place_matrix(model, rows, compute, shards)
    return {
        "embedding": _embedding(model, compute, copies.get("embedding")),
        "norm": model.params["norm"]["scale"],
        "lm_head": lm_head,
        **replicate(model, {"tokens": vocabulary.astype(np.int32), "columns": columns}),
    }


def _embedding(model: TargetModel, compute: Compute, copy: np.ndarray | None) -> Matrix:
    own = model.params["embedding"]
    is_packed = not isinstance(own, jax.Array)
    if copy is not None and (is_packed or not np.array_equal(as_table(copy), own)):
        return replicate(model, as_table(copy))
    if is_packed and not _reads_same_layouts(model, compute):
        weight = embedding_weight(model.config)
        return load_packed_table(model.checkpoint, weight, compute, model.mesh)
    return own


def _can_share_lm_head(model: TargetModel, compute: Compute) -> bool:
    """A drafter's rounding would make a quantised one no smaller."""
    if compute == model.compute:
        return True
    is_quantized = weight_table(model.config)[-1].is_quantized_in(model.checkpoint)
    return is_quantized and model.compute.shards == 1 and _reads_same_layouts(model, compute)


def _reads_same_layouts(model: TargetModel, compute: Compute) -> bool:
    """Not so in training on a CPU, where the target runs in the kernels and the head in XLA."""
    return type(compute.backend) is type(model.compute.backend)
