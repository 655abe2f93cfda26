"""The one decoder of every family."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from specformer_jax.models.compute import Compute
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.layers.attention import new_cache
from specformer_jax.models.layers.decoder import apply_layer
from specformer_jax.models.mesh import MODEL
from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import AttentionMetadata, KVCache


class ModelOutput(NamedTuple):
    final: Float[Array, "tokens width"]
    hidden_states: Float[Array, "tokens layers width"]
    caches: tuple[KVCache, ...]


@dataclass(frozen=True)
class Transformer:
    """Its `params` are always loaded, never initialised: `weights.py` lists them."""

    config: ModelConfig
    compute: Compute

    def __call__(
        self,
        params: PyTree[Array],
        tokens: Int[Array, " tokens"],
        caches: tuple[KVCache, ...],
        metadata: AttentionMetadata,
        aux_layers: tuple[int, ...] = (),
    ) -> ModelOutput:
        """`aux_layers` index the hidden states as transformers does: 0 is the embedding."""
        config, backend = self.config, self.compute.backend
        positions = metadata.to_flat(metadata.index - metadata.first)
        rotation = cache(lambda rope, head_dim: rope.at(positions, head_dim))
        states, written = [backend.embed(params["embedding"], tokens, self.compute.dtype)], []
        for i, (spec, kv_cache) in enumerate(zip(config.layers, caches, strict=True)):
            inputs = states[-1], rotation(spec.rope, spec.head_dim), kv_cache, metadata
            with jax.named_scope(f"layer_{i}"):
                x, kv_cache = apply_layer(spec, self.compute, params[f"layer_{i}"], *inputs)
            states.append(x)
            written.append(kv_cache)
        final = backend.rms_norm(states.pop(), params["norm"]["scale"], config.norm_epsilon)
        chosen = [[*states, final][i] for i in aux_layers]
        hidden_states = jnp.stack(chosen, axis=1) if chosen else final[:, None][:, :0]
        return ModelOutput(final, hidden_states, tuple(written))

    @jax.named_scope("lm_head")
    def logits(
        self,
        params: PyTree[Array],
        final: Float[Array, "*tokens width"],
        used: Int[Array, ""] | None = None,
    ) -> Logits:
        """Past the first `used` tokens, the logits may hold anything."""
        values = self.compute.backend.linear(final, params["lm_head"]["kernel"], jnp.float32, used)
        tokens = jnp.arange(values.shape[-1])
        if self.compute.shards == 1:
            return Logits(values, tokens)
        tokens += lax.axis_index(MODEL) * len(tokens)
        return Logits(jnp.where(tokens < self.config.vocab_size, values, -jnp.inf), tokens, MODEL)

    def new_caches(self, slots: int, length: int) -> tuple[KVCache, ...]:
        return tuple(new_cache(spec, self.compute, slots, length) for spec in self.config.layers)
