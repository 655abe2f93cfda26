"""The frozen parts of the target model that a trained drafter borrows."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Array, Int

from specformer_jax.drafters.placement import place_matrix, replicate
from specformer_jax.models.compute import Compute
from specformer_jax.models.layers.basic import as_table
from specformer_jax.models.loader import TargetModel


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
