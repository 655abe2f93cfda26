"""Gated DeltaNet over a flat batch: a short convolution, then the delta rule."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specformer_jax.models.compute import Compute
from specformer_jax.models.config import DeltaNetSpec, LayerSpec
from specformer_jax.models.layers.basic import Dense, RMSNorm
from specformer_jax.ops import AttentionMetadata
from specformer_jax.ops.attention.xla import MASKED
from specformer_jax.ops.delta_rule import Updates, delta_rule


class RecurrentState(NamedTuple):
    matrix: Float[Array, "slot heads key_dim value_dim"]
    # The convolution's latest inputs.
    window: Float[Array, "slot taps-1 channels"]

    @classmethod
    def new(cls, spec: DeltaNetSpec, compute: Compute, slots: int) -> "RecurrentState":
        spec = spec.shard(compute.shards)
        return cls(
            jnp.zeros((slots, spec.value_heads, spec.key_dim, spec.value_dim), jnp.float32),
            jnp.zeros((slots, spec.conv_width - 1, sum(spec.channels)), compute.dtype),
        )


class PendingState(NamedTuple):
    """A pass's effect, held back until it is known which of its drafts are accepted."""

    before: RecurrentState
    updates: Updates
    conv_inputs: Float[Array, "rows taps-1+time channels"]

    def commit(self, count: Int[Array, " rows"]) -> RecurrentState:
        updates = self.updates.only(jnp.arange(self.updates.keys.shape[2]) < count[:, None])
        latest = count[:, None] + jnp.arange(self.before.window.shape[1])
        window = jnp.take_along_axis(self.conv_inputs, latest[..., None], axis=1)
        return RecurrentState(updates.applied_to(self.before.matrix), window)


class GatedDeltaNet(nn.Module):
    layer: LayerSpec
    spec: DeltaNetSpec
    compute: Compute

    @nn.compact
    def __call__(
        self, x: Float[Array, "tokens width"], state: RecurrentState, metadata: AttentionMetadata
    ) -> tuple[Float[Array, "tokens width"], PendingState]:
        spec, params = self.spec.shard(self.compute.shards), self.variables["params"]
        sizes = sum(spec.channels), spec.channels[2], spec.value_heads, spec.value_heads
        projected = Dense(sum(sizes) * self.compute.shards, self.compute, name="in")(x)
        qkv, gate, b, a = jnp.split(projected, np.cumsum(sizes[:-1]), axis=-1)

        def by_rows(x: Array) -> Array:
            return metadata.zero_padding(metadata.to_rows(x))

        # A text begins anew at position 0, be it in a refilled slot or within a pack.
        position = metadata.index - metadata.first
        conv_inputs = jnp.hstack([state.window, by_rows(qkv)])
        mixed = nn.silu(_causal_conv(conv_inputs, params["conv"][:, 0].T, position))
        b, a = (by_rows(y).astype(jnp.float32) for y in (b, a))
        log_alpha = -jnp.exp(params["a_log"]) * nn.softplus(a + params["dt_bias"])
        log_alpha = jnp.where(position[..., None] == 0, MASKED, log_alpha)
        inputs = *_heads(mixed, spec), log_alpha, nn.sigmoid(b)
        outputs, updates = delta_rule(state.matrix, *(y.swapaxes(1, 2) for y in inputs))

        outputs = metadata.to_flat(outputs.swapaxes(1, 2)).astype(x.dtype)
        normed = RMSNorm(self.layer.norm_epsilon, self.compute, name="norm")(outputs)
        out = Dense(self.layer.width, self.compute, split_input=True, name="out")
        y = out(normed.reshape(gate.shape) * nn.silu(gate))
        return y, PendingState(state, updates, conv_inputs)


def _causal_conv(
    inputs: Float[Array, "rows taps-1+time channels"],
    taps: Float[Array, "taps channels"],
    position: Int[Array, "rows time"],
) -> Float[Array, "rows time channels"]:
    time, total = position.shape[1], jnp.zeros((), jnp.float32)
    for i, tap in enumerate(taps):
        in_text = position[..., None] >= len(taps) - 1 - i
        total += jnp.where(in_text, inputs[:, i : i + time], 0) * tap
    return total


def _heads(
    mixed: Float[Array, "rows time channels"], spec: DeltaNetSpec
) -> tuple[Float[Array, "rows time value_heads dim"], ...]:
    """Queries, keys and values. Each key head serves a run of value heads."""

    def unit_heads(x: Array) -> Array:
        x = x.reshape(*x.shape[:2], spec.key_heads, spec.key_dim)
        x *= lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)
        return x.repeat(spec.value_heads // spec.key_heads, axis=2)

    queries, keys, values = jnp.split(mixed, np.cumsum(spec.channels[:2]), axis=-1)
    values = values.reshape(*values.shape[:2], spec.value_heads, spec.value_dim)
    return unit_heads(queries) * spec.key_dim**-0.5, unit_heads(keys), values
