"""Attention through cuDNN's fused kernel, for half-precision types on NVIDIA GPUs."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from specformer_jax.ops.cache import KVCache
from specformer_jax.ops.flat_batch import AttentionMetadata
from specformer_jax.ops.xla import LONG_ROW, Backend


@dataclass(frozen=True)
class CudnnBackend(Backend):
    name: ClassVar[str] = "cuDNN attention"

    def attend(
        self,
        queries: Float[Array, "batch time heads dim"],
        cache: KVCache,
        metadata: AttentionMetadata,
    ) -> Float[Array, "batch time heads dim"]:
        slots, metadata = cache.slots, metadata.shortened()
        if slots is None:
            return _attend_in_order(queries, cache.keys, cache.values, metadata)
        if len(slots) == 1 or metadata.time >= LONG_ROW:
            return _attend_in_order(queries, cache.keys[slots], cache.values[slots], metadata)

        # cuDNN cannot skip slots. Idle ones get a short context, which is cheaper than a gather.
        def spread(x: Array) -> Array:
            return jnp.zeros((len(cache.keys), *x.shape[1:]), x.dtype).at[slots].set(x)

        wide_queries, wide_metadata = jax.tree.map(spread, (queries, metadata))
        return _attend_in_order(wide_queries, cache.keys, cache.values, wide_metadata)[slots]


def _attend_in_order(
    queries: Float[Array, "batch time heads dim"],
    keys: Float[Array, "batch length kv_heads dim"],
    values: Float[Array, "batch length kv_heads dim"],
    metadata: AttentionMetadata,
) -> Float[Array, "batch time heads dim"]:
    batch, time, heads, dim = queries.shape
    _, length, kv_heads, _ = keys.shape
    group = heads // kv_heads
    # The heads that share a key head become extra queries, so each key is read once.
    folded = queries.reshape(batch, time, kv_heads, group, dim).swapaxes(2, 3)
    mixed = jax.nn.dot_product_attention(
        folded.reshape(batch, time * group, kv_heads, dim),
        keys,
        values,
        mask=jnp.repeat(metadata.sees(jnp.arange(length)), group, axis=1)[:, None],
        key_value_seq_lengths=metadata.start + time,
        implementation="cudnn",
    )
    return mixed.reshape(folded.shape).swapaxes(2, 3).reshape(queries.shape)
