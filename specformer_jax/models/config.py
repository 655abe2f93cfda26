"""An architecture as data: a spec for each layer."""

import math
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specformer_jax.models.rope import Rope
from specformer_jax.ops import Activation


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> tuple[int, int, int]:
        """Of queries, keys and values."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    def shard(self, shards: int) -> "DeltaNetSpec":
        heads = self.key_heads // shards, self.value_heads // shards
        return DeltaNetSpec(*heads, self.key_dim, self.value_dim, self.conv_width)


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    per_token: int
    # Of each expert's MLP.
    width: int
    # Whether the weights of a token's experts add up to one.
    renormalises: bool = True
    # As in Gemma 4: the router, the experts and the MLP beside them have norms of their own, and
    # each expert a scale. Otherwise an MLP beside them has a gate.
    has_own_norms: bool = False


@dataclass(frozen=True)
class LayerSpec:
    width: int
    # Beside experts it is that of the MLP which all tokens share, or 0 if there is none.
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float = 1e-6
    rope: Rope = Rope()  # noqa: RUF009, it is frozen.
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    # How many positions a token sees, its own included. None: all.
    window: int | None = None
    activation: Activation = "silu"
    # Norms on what attention and the MLP add to the residual.
    post_norms: bool = False
    # A sigmoid gate on attention's output, which is projected beside each query.
    output_gate: bool = False
    # In place of attention.
    delta_net: DeltaNetSpec | None = None
    experts: ExpertsSpec | None = None
    # On what attention and the MLP add to the residual.
    residual_scale: float = 1.0
    # A norm without a scale on the values.
    value_norm: bool = False
    # The values are the keys as they were before their norm and RoPE.
    values_from_keys: bool = False
    # The earlier layer whose cache it reads, if it has no keys and values of its own.
    shares_cache_of: int | None = None
    # Of its per-layer embedding, which gates a third branch. 0: it has none.
    per_layer_width: int = 0
    # Whether a stored number multiplies its output.
    scales_output: bool = False
    # These two are folded into the norms' scales at load. Without `qk_norm`, see `scaled_rope`.
    zero_centred_norms: bool = False
    query_gain: float = 1.0

    @property
    def scaled_rope(self) -> Rope:
        """It scales queries and keys alike, so it can carry a `query_gain` that no norm does."""
        gain = 1.0 if self.qk_norm else math.sqrt(self.query_gain)
        return replace(self.rope, attention_factor=self.rope.attention_factor * gain)

    @property
    def kv_projections(self) -> tuple[str, ...]:
        if self.shares_cache_of is not None:
            return ()
        return ("k",) if self.values_from_keys else ("k", "v")

    def kv_heads_of_shard(self, shards: int) -> int:
        """With more shards than key heads, each has a copy of the one that its queries read."""
        return max(self.kv_heads // shards, 1)

    @property
    def active_mlp_width(self) -> int:
        """That of a dense MLP with as much arithmetic for a token."""
        return self.mlp_width + (self.experts.per_token * self.experts.width if self.experts else 0)

    def plain(self) -> "LayerSpec":
        """A Llama layer of the same sizes, as a draft head has."""
        sizes = self.width, self.active_mlp_width, self.heads, self.kv_heads, self.head_dim
        rope = replace(self.rope, fraction=1.0, is_proportional=False)
        return LayerSpec(*sizes, self.norm_epsilon, rope, qk_norm=self.qk_norm)


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    context: int
    layers: tuple[LayerSpec, ...]
    tied: bool = False
    end_tokens: tuple[int, ...] = ()
    embedding_scale: float = 1.0
    # Folded into the last norm, so all that borrows the norm and the LM head has it too.
    logit_scale: float = 1.0
    # Logits are squashed into plus or minus this.
    logit_cap: float | None = None
    # Then tables, and matrices on the CPU kernels, are not widened. Other types become float32.
    stored_in_bfloat16: bool = True
    # Of a quantised model: the mean size of a weight in its matrices, scales included.
    bits_per_weight: float | None = None
    # Whether its embedding and LM head are left out of that, since they are not quantised.
    has_plain_tables: bool = False
    # Its name in families/registry.py. No arithmetic depends on it.
    family: str = "Llama"

    @property
    def width(self) -> int:
        return self.layers[-1].width

    @property
    def norm_epsilon(self) -> float:
        return self.layers[-1].norm_epsilon

    @property
    def is_recurrent(self) -> bool:
        """Whether a layer keeps a state that cannot go back to an earlier position."""
        return any(spec.delta_net for spec in self.layers)

    @property
    def has_experts(self) -> bool:
        return any(spec.experts for spec in self.layers)

    @property
    def window(self) -> int:
        """The widest among the layers, or 0 if none has one."""
        return max(0 if spec.delta_net else spec.window or 0 for spec in self.layers)

    def is_end(self, tokens: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        return (tokens[..., None] == jnp.array(self.end_tokens, jnp.int32)).any(axis=-1)
