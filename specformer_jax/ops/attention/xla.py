"""The reference attention, in plain JAX. The others replace the parts that they do faster."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specformer_jax.ops.cache import KVCache
from specformer_jax.ops.flat_batch import AttentionMetadata

# Accelerators multiply float32 with fewer bits unless told not to, which would change tokens.
EXACT = lax.Precision.HIGHEST
MASKED = -1e30
# A row of so many tokens or more is a part of a prompt, not a chain of drafts.
LONG_ROW = 34
# Positions that one turn of the loop reads.
BLOCK = 128

Queries = Float[Array, "rows time heads dim"]
KeysOrValues = Float[Array, "rows time kv_heads dim"]


@dataclass(frozen=True)
class AttentionBackend:
    """It decides how a page is laid out, writes pages and reads them. It has no gradient."""

    name: ClassVar[str] = "XLA attention"
    page_size: ClassVar[int] = 32

    def new_cache(self, pages: int, heads: int, dim: int, dtype: DTypeLike) -> KVCache:
        zeros = jnp.zeros((pages, self.page_size, heads, dim), dtype)
        return KVCache(page_size=self.page_size, keys=zeros, values=zeros)

    def new_causal_cache(
        self, pages: int, heads: int, dim: int, dtype: DTypeLike, window: int | None
    ) -> KVCache:
        """For the target in the engine: each query sees all before it, or this `window`.

        Rows without tokens come last. A back end may have a kernel that needs these promises.
        """
        return self.new_cache(pages, heads, dim, dtype)

    def write(
        self, cache: KVCache, keys: KeysOrValues, values: KeysOrValues, metadata: AttentionMetadata
    ) -> KVCache:
        return cache.replace(
            keys=cache.scatter(cache.keys, keys, metadata),
            values=cache.scatter(cache.values, values, metadata),
        )

    def attend(self, queries: Queries, cache: KVCache, metadata: AttentionMetadata) -> Queries:
        if len(queries) == 1 or metadata.time < LONG_ROW:
            return _attend_by_blocks(queries, cache, metadata.shortened())

        # One at a time, so that a long prompt does not make the others read as far as it does.
        def attend_one(row: tuple[Array, ...]) -> Array:
            own, table, start, first = (x[None] for x in row)
            alone = AttentionMetadata(start, first)
            return _attend_by_blocks(own, cache.replace(table=table), alone)[0]

        metadata = metadata.shortened()
        return lax.map(attend_one, (queries, cache.table, metadata.start, metadata.first))


def _attend_by_blocks(queries: Queries, cache: KVCache, metadata: AttentionMetadata) -> Queries:
    """A running softmax, from each row's first visible block until the longest row is done."""
    rows, time, _, dim = queries.shape
    grouped = queries.reshape(rows, time, cache.keys.shape[2], -1, dim)
    precision = EXACT if queries.dtype == jnp.float32 else None
    first_block = metadata.first.min(axis=1) // BLOCK

    def product(axes: str, a: Array, b: Array) -> Array:
        return jnp.einsum(axes, a, b, precision=precision, preferred_element_type=jnp.float32)

    def add_block(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = carry
        positions = (first_block[:, None] + i) * BLOCK + jnp.arange(BLOCK)
        pages = cache.pages_at(positions[:, :: cache.page_size])
        keys, values = (x[pages].reshape(rows, BLOCK, -1, dim) for x in (cache.keys, cache.values))
        scores = product("btkgd,bskd->bktgs", grouped, keys) * dim**-0.5
        scores = jnp.where(metadata.sees(positions)[:, None, :, None], scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        return (
            new_peak,
            total * fade + weights.sum(axis=-1, keepdims=True),
            mixed * fade + product("bktgs,bskd->bktgd", weights.astype(values.dtype), values),
        )

    mixed = jnp.zeros_like(grouped.swapaxes(1, 2), jnp.float32)
    zero = mixed[..., :1]
    blocks = (metadata.index[:, -1] // BLOCK - first_block).max() + 1
    _, total, mixed = lax.fori_loop(0, blocks, add_block, (zero + MASKED, zero, mixed))
    return (mixed / total).swapaxes(1, 2).reshape(queries.shape).astype(queries.dtype)
