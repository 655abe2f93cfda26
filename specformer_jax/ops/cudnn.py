"""Attention through cuDNN's fused kernel, for half-precision types on NVIDIA GPUs."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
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


@functools.cache
def cudnn_fault(device: jax.Device, head_dim: int) -> str | None:
    """Why cuDNN's attention cannot be trusted here, if so, from a trial beside XLA's."""
    rng = np.random.default_rng(0)
    queries, keys, values = (
        jax.device_put(rng.normal(size=(2, time, heads, head_dim)).astype(jnp.bfloat16), device)
        for time, heads in ((5, 8), (256, 2), (256, 2))
    )
    inputs = queries, KVCache(keys, values), AttentionMetadata.causal(jnp.array([3, 170]), 5)
    try:
        fused = np.asarray(jax.jit(CudnnBackend().attend)(*inputs), np.float32)
    except Exception as error:  # JAX, XLA and cuDNN share no base class.
        return f"{type(error).__name__}: {error}".splitlines()[0]
    plain = np.asarray(jax.jit(Backend().attend)(*inputs), np.float32)
    return None if np.allclose(fused, plain, atol=0.05) else "its result differs from XLA's"
