"""An architecture as data: a spec for each layer."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specformer_jax.models.rope import Rope


@dataclass(frozen=True)
class LayerSpec:
    width: int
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


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    context: int
    layers: tuple[LayerSpec, ...]
    tied: bool = False
    end_tokens: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        return self.layers[-1].width

    @property
    def norm_epsilon(self) -> float:
        return self.layers[-1].norm_epsilon

    def is_end(self, tokens: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        return (tokens[..., None] == jnp.array(self.end_tokens, jnp.int32)).any(axis=-1)
