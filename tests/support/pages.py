"""Paged caches and drafters' states, for tests that go without the engine."""

import jax
import jax.numpy as jnp
import numpy as np

from specformer_jax.ops import AttentionMetadata
from specformer_jax.ops.cache import consecutive_pages, with_tables


def filled_cache(attention, keys, values):
    """Of [sequence, position, heads, dim], in pages that lie in no order."""
    sequences, length, heads, dim = keys.shape
    shape, table = consecutive_pages(sequences, length, attention.page_size)
    table = 1 + np.random.default_rng(0).permutation(table.size).reshape(table.shape)
    cache = attention.new_cache(shape.pages, heads, dim, keys.dtype)
    whole = AttentionMetadata.causal(jnp.zeros(sequences, jnp.int32), length)
    return attention.write(cache.replace(table=jnp.int32(table)), keys, values, whole)


def of_sequences(cache, sequences):
    """For a batch of these. None: of all."""
    return cache if sequences is None else cache.replace(table=cache.table[jnp.asarray(sequences)])


def drafter_state(drafter, rows, length):
    shape, table = consecutive_pages(rows, length, drafter.compute.backend.attention.page_size)
    return with_tables(drafter.new_state(rows, shape.pages), table, table)


def gathered_attention(queries, keys, values, bias, query_counts, key_counts, table):
    """Stands in for cuDNN's paged kernel."""
    keys, values = (x[table].reshape(len(table), -1, *x.shape[2:]) for x in (keys, values))
    lengths = {"query_seq_lengths": query_counts, "key_value_seq_lengths": key_counts}
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(queries, keys, values, bias, **lengths)
