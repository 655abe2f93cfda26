"""Grouped-query attention over a flat batch."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from specformer_jax.models.compute import Compute
from specformer_jax.models.config import LayerSpec
from specformer_jax.models.layers.basic import Dense, RMSNorm
from specformer_jax.ops import AttentionMetadata, KVCache, Rotation

Heads = Float[Array, "*tokens heads dim"]


class Attention(nn.Module):
    """Drafters use its two ends apart from the middle."""

    spec: LayerSpec
    compute: Compute

    def setup(self) -> None:
        spec, compute = self.spec, self.compute
        heads = spec.heads * (1 + spec.output_gate) + 2 * spec.kv_heads
        self.qkv = Dense(heads * spec.head_dim, compute, spec.qkv_bias)
        self.out = Dense(spec.width, compute, spec.out_bias, split_input=True)
        if spec.qk_norm:
            self.query_norm = RMSNorm(spec.norm_epsilon, compute)
            self.key_norm = RMSNorm(spec.norm_epsilon, compute)

    def __call__(
        self,
        x: Float[Array, "tokens in"],
        rotation: Rotation | None,
        cache: KVCache,
        metadata: AttentionMetadata,
    ) -> tuple[Float[Array, "tokens width"], KVCache]:
        """Only here is the batch laid out by rows, since the cost is reading each row's cache."""
        attention, (heads, gate) = self.compute.backend.attention, self._project(x, rotation)
        queries, keys, values = map(metadata.to_rows, heads)
        cache = attention.write(cache, keys, values, metadata)
        mixed = metadata.to_flat(attention.attend(queries, cache, metadata))
        return self.combine(mixed if gate is None else mixed * nn.sigmoid(gate)), cache

    def project(
        self, x: Float[Array, "*tokens in"], rotation: Rotation | None
    ) -> tuple[Heads, Heads, Heads]:
        """Queries, keys and values, from one matrix product."""
        return self._project(x, rotation)[0]

    def _project(
        self, x: Float[Array, "*tokens in"], rotation: Rotation | None
    ) -> tuple[tuple[Heads, Heads, Heads], Heads | None]:
        spec, kv_heads = self.spec, self.spec.kv_heads // self.compute.shards
        fused = self.qkv(x).reshape(*x.shape[:-1], -1, spec.head_dim)
        heads, gate = fused.shape[-2] - 2 * kv_heads, None
        queries, keys, values = jnp.split(fused, [heads, heads + kv_heads], axis=-2)
        if spec.output_gate:
            queries, gate = queries[..., ::2, :], queries[..., 1::2, :]
        if spec.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if rotation is not None:
            queries, keys = (self.compute.backend.rotate(x, rotation) for x in (queries, keys))
        return (queries, keys, values), gate

    def combine(self, mixed: Heads) -> Float[Array, "*tokens width"]:
        return self.out(mixed.reshape(*mixed.shape[:-2], -1))


def new_cache(spec: LayerSpec, compute: Compute, pages: int) -> KVCache:
    heads = spec.kv_heads // compute.shards
    return compute.backend.attention.new_cache(pages, heads, spec.head_dim, compute.dtype)
