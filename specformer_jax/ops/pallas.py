"""Attention on a TPU: one Pallas kernel for verification, prompt chunks and long packs."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specformer_jax.ops.cache import KVCache
from specformer_jax.ops.flat_batch import AttentionMetadata
from specformer_jax.ops.xla import LONG_ROW, MASKED, Backend, Matrix

# A part of an array that the kernel has in the chip's fast memory.
Ref = Any

# Queries in that memory at once, over all heads. With their sums they fill about half of it.
# A head that is wider than the lanes counts as several.
TILE_QUERIES = 2048
SUBLANES, LANES = 16, 128


@dataclass(frozen=True)
class PallasBackend(Backend):
    """The cache is [slot, position, kv_heads * dim], so a block of positions is one transfer."""

    name: ClassVar[str] = "Pallas attention"
    block: ClassVar[int] = 256

    def linear(
        self,
        x: Float[Array, "*rows in"],
        matrix: Matrix,
        dtype: DTypeLike,
        used: Int[Array, ""] | None = None,
    ) -> Float[Array, "*rows out"]:
        # Or XLA folds the next reshape into the product, and transposes the matrix at every call.
        return lax.optimization_barrier(super().linear(x, matrix, dtype))

    def new_cache(self, slots: int, length: int, heads: int, dim: int, dtype: DTypeLike) -> KVCache:
        shape = (slots, self.whole_blocks(length), heads * dim)
        return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def write(
        self,
        cache: KVCache,
        keys: Float[Array, "batch time kv_heads dim"],
        values: Float[Array, "batch time kv_heads dim"],
        metadata: AttentionMetadata,
    ) -> KVCache:
        keys, values = (x.reshape(*x.shape[:2], -1) for x in (keys, values))
        if len(keys) > 1 and metadata.time < LONG_ROW:
            return super().write(cache, keys, values, metadata)
        # A scatter goes position by position, which is slow for a prompt or a pack.
        for row, slot in enumerate(cache.slot_of_each_row()):
            corner = slot, metadata.start[row], 0
            cache = replace(
                cache,
                keys=lax.dynamic_update_slice(cache.keys, keys[row, None], corner),
                values=lax.dynamic_update_slice(cache.values, values[row, None], corner),
            )
        return cache

    def attend(
        self,
        queries: Float[Array, "batch time heads dim"],
        cache: KVCache,
        metadata: AttentionMetadata,
    ) -> Float[Array, "batch time heads dim"]:
        batch, time, heads, dim = queries.shape
        kv_heads = cache.keys.shape[-1] // dim
        # The heads that share a key head become extra rows, so each key is read once for all.
        group = heads // kv_heads
        rows = time * group
        room = TILE_QUERIES // max(kv_heads, 4) // pl.cdiv(dim, LANES)
        tile = pl.align_to(min(rows, room), SUBLANES)
        folded = queries.reshape(batch, time, kv_heads, group, dim).swapaxes(1, 2)
        # Padding sees one position only, so that a tile of nothing else reads one block.
        is_token = jnp.arange(time) < metadata.counts[:, None]
        last = jnp.where(is_token, metadata.index, metadata.first)
        reach = jnp.repeat(jnp.stack([metadata.first, last], axis=-1), group, axis=1)
        padding = (0, -rows % tile), (0, 0)
        mixed = _attend_in_tiles(
            jnp.pad(folded.reshape(batch, kv_heads, rows, dim), [(0, 0), (0, 0), *padding]),
            jnp.pad(reach, [(0, 0), *padding], mode="edge"),
            cache,
            tile,
            self.block,
        )
        return mixed[:, :, :rows].reshape(folded.shape).swapaxes(1, 2).reshape(queries.shape)


def _attend_in_tiles(
    queries: Float[Array, "batch kv_heads rows dim"],
    reach: Int[Array, "batch rows 2"],
    cache: KVCache,
    tile: int,
    block: int,
) -> Float[Array, "batch kv_heads rows dim"]:
    """`reach` holds the first and the last position that each row sees."""
    batch, kv_heads, rows, dim = queries.shape
    tiles, blocks = rows // tile, reach.reshape(-1, tile, 2) // block
    lowest, highest = blocks[..., 0].min(axis=1), blocks[..., 1].max(axis=1)

    def cache_block(b: Array, t: Array, step: Array, slots: Ref, lowest: Ref, highest: Ref) -> Any:
        # A tile that is done names its last block again, which Pallas does not fetch twice.
        i = b * tiles + t
        return slots[b], jnp.minimum(lowest[i] + step, highest[i]), 0

    of_queries = pl.BlockSpec((None, kv_heads, tile, dim), lambda b, t, *_: (b, 0, t, 0))
    of_reach = pl.BlockSpec((None, tile, 2), lambda b, t, *_: (b, t, 0))
    of_cache = pl.BlockSpec((None, block, kv_heads * dim), cache_block)
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=3,
        grid=(batch, tiles, (highest - lowest).max() + 1),
        in_specs=[of_queries, of_reach, of_cache, of_cache],
        out_specs=of_queries,
        scratch_shapes=[pltpu.VMEM((kv_heads, tile, n), jnp.float32) for n in (1, 1, dim)],
    )
    # Or XLA may copy a whole layer's cache to the fast memory and back.
    stored = (pltpu.with_memory_space_constraint(x, pltpu.HBM) for x in (cache.keys, cache.values))
    return pl.pallas_call(
        partial(_kernel, tiles),
        jax.ShapeDtypeStruct(queries.shape, queries.dtype),
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(("parallel", "parallel", "arbitrary")),
        cost_estimate=_cost_of_full_rows(queries, cache, tiles),
        name="attention",
    )(cache.slot_of_each_row(), lowest, highest, queries, reach, *stored)


def _kernel(tiles: int, _: Ref, lowest: Ref, highest: Ref, *refs: Ref) -> None:
    """Adds one block of the cache to one tile's running softmax, which is float32."""
    queries, reach, keys, values, result, peak, total, mixed = refs
    (kv_heads, tile, dim), block = queries.shape, keys.shape[0]
    i, step = pl.program_id(0) * tiles + pl.program_id(1), pl.program_id(2)
    current = lowest[i] + step

    @pl.when(step == 0)
    def start() -> None:
        peak[...] = jnp.full(peak.shape, MASKED, peak.dtype)
        total[...] = jnp.zeros(total.shape, total.dtype)
        mixed[...] = jnp.zeros(mixed.shape, mixed.dtype)

    @pl.when(current <= highest[i])
    def add_block() -> None:
        position = current * block + lax.broadcasted_iota(jnp.int32, (tile, block), 1)
        seen = (reach[:, :1] <= position) & (position <= reach[:, 1:])
        product = partial(jnp.einsum, preferred_element_type=jnp.float32)
        for head in range(kv_heads):
            lanes = pl.ds(head * dim, dim)
            scores = product("td,sd->ts", queries[head], keys[:, lanes]) * dim**-0.5
            scores = jnp.where(seen, scores, MASKED)
            new_peak = jnp.maximum(peak[head], scores.max(axis=1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak[head] - new_peak)
            added = product("ts,sd->td", weights.astype(values.dtype), values[:, lanes])
            peak[head] = new_peak
            total[head] = total[head] * fade + weights.sum(axis=1, keepdims=True)
            mixed[head] = mixed[head] * fade + added

    @pl.when(step == pl.num_programs(2) - 1)
    def finish() -> None:
        result[...] = (mixed[...] / total[...]).astype(result.dtype)


def _cost_of_full_rows(queries: Array, cache: KVCache, tiles: int) -> pl.CostEstimate:
    """The most that a call can cost, since the compiler cannot know the rows' lengths."""
    batch, kv_heads, rows, dim = queries.shape
    _, length, width = cache.keys.shape
    scores = batch * kv_heads * rows * length
    moved = 2 * (batch * tiles * length * width + queries.size) * queries.dtype.itemsize
    return pl.CostEstimate(flops=4 * scores * dim, transcendentals=scores, bytes_accessed=moved)
