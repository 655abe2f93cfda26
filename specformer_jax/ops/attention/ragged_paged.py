"""Attention on a TPU through JAX's ragged paged kernel, which its authors have run on chips.

It is causal, and tiles only some heads. Our own kernel serves the other heads, drafters and packs.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from flax import struct
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.typing import DTypeLike

from specformer_jax.ops.attention.pallas import LANES, PallasAttention, write_pages
from specformer_jax.ops.attention.xla import LONG_ROW, KeysOrValues, Queries
from specformer_jax.ops.cache import KVCache
from specformer_jax.ops.flat_batch import AttentionMetadata

PAGES_PER_BLOCK = 4
# Each sequence in a block of queries costs the whole block, so verification takes small ones.
QUERIES_A_BLOCK, QUERIES_A_LONG_BLOCK = 8, 32


class InterleavedCache(KVCache, kw_only=True):
    """`keys` is [page, position, 2 * kv_heads, dim], with each head's value after its key."""

    window: int | None = struct.field(pytree_node=False)


@dataclass(frozen=True)
class RaggedPagedAttention(PallasAttention):
    name: ClassVar[str] = "ragged paged attention"

    def new_causal_cache(
        self, pages: int, heads: int, dim: int, dtype: DTypeLike, window: int | None
    ) -> KVCache:
        if dim % LANES or not (heads in (1, 2, 4) or heads % 8 == 0):
            return self.new_cache(pages, heads, dim, dtype)
        both = jnp.zeros((pages, self.page_size, 2 * heads, dim), dtype)
        no_values = jnp.zeros((pages, 0), dtype)
        return InterleavedCache(
            page_size=self.page_size, keys=both, values=no_values, window=window
        )

    def write(
        self, cache: KVCache, keys: KeysOrValues, values: KeysOrValues, metadata: AttentionMetadata
    ) -> KVCache:
        if not isinstance(cache, InterleavedCache):
            return super().write(cache, keys, values, metadata)
        both = jnp.stack([keys, values], axis=3).reshape(*keys.shape[:2], -1, keys.shape[3])
        return cache.replace(keys=write_pages(cache, cache.keys, both, metadata))

    def attend(self, queries: Queries, cache: KVCache, metadata: AttentionMetadata) -> Queries:
        if not isinstance(cache, InterleavedCache):
            return super().attend(queries, cache, metadata)
        # The kernel starts to fetch a first sequence even where a whole shard is idle.
        counts = metadata.counts.at[0].max(1)
        mixed = ragged_paged_attention(
            metadata.to_flat(queries),
            cache.keys,
            metadata.start + counts,
            cache.page_table,
            jnp.cumulative_sum(counts, include_initial=True),
            (counts > 0).sum(keepdims=True),
            sm_scale=queries.shape[-1] ** -0.5,
            sliding_window=cache.window,
            num_kv_pages_per_block=min(PAGES_PER_BLOCK, cache.page_table.shape[1]),
            num_queries_per_block=QUERIES_A_BLOCK
            if metadata.time < LONG_ROW
            else QUERIES_A_LONG_BLOCK,
        )
        return metadata.zero_padding(metadata.to_rows(mixed))
