"""The one decoder of every family."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from specformer_jax.models.compute import Compute
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.layers.decoder import (
    LayerCache,
    PerLayer,
    States,
    apply_layer,
    new_layer_cache,
)
from specformer_jax.models.layers.delta_net import PendingState
from specformer_jax.models.mesh import MODEL
from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import AttentionMetadata
from specformer_jax.ops.cache import CacheShape, consecutive_pages, with_tables


class ModelOutput(NamedTuple):
    final: Float[Array, "tokens width"]
    hidden_states: Float[Array, "tokens layers width"]
    written: tuple[LayerCache | PendingState, ...]

    def caches(self, kept: Int[Array, " rows"]) -> tuple[LayerCache, ...]:
        """After each row's first `kept` tokens. In a KV cache the others merely go stale."""
        return tuple(x.commit(kept) if isinstance(x, PendingState) else x for x in self.written)


@dataclass(frozen=True)
class Transformer:
    """Its `params` are always loaded, never initialised: `weights.py` lists them."""

    config: ModelConfig
    compute: Compute

    def __call__(
        self,
        params: PyTree[Array],
        tokens: Int[Array, " tokens"],
        caches: tuple[LayerCache, ...],
        metadata: AttentionMetadata,
        aux_layers: tuple[int, ...] = (),
    ) -> ModelOutput:
        """`aux_layers` index the hidden states as transformers does: 0 is the embedding."""
        config, backend = self.config, self.compute.backend
        positions = metadata.to_flat(metadata.index - metadata.first)
        rotation = cache(lambda rope, head_dim: rope.at(positions, head_dim))
        embedded = backend.embed(params["embedding"], tokens, self.compute.dtype)
        states = [embedded * config.embedding_scale]
        written: list[PyTree] = []
        per_layer = self._per_layer_embeddings(params, tokens, states[0])
        for i, (spec, before) in enumerate(zip(config.layers, caches, strict=True)):
            read = before if spec.shares_cache_of is None else written[spec.shares_cache_of]
            inputs = states[-1], rotation(spec.scaled_rope, spec.head_dim), read, metadata
            with jax.named_scope(f"layer_{i}"):
                x, after = apply_layer(
                    spec, self.compute, params[f"layer_{i}"], *inputs, per_layer[i]
                )
            states.append(x)
            written.append(after if spec.shares_cache_of is None else before)
        final = backend.rms_norm(states.pop(), params["norm"]["scale"], config.norm_epsilon)
        chosen = [[*states, final][i] for i in aux_layers]
        hidden_states = jnp.stack(chosen, axis=1) if chosen else final[:, None][:, :0]
        return ModelOutput(final, hidden_states, tuple(written))

    def _per_layer_embeddings(
        self, params: PyTree[Array], tokens: Int[Array, " tokens"], embedded: States
    ) -> Sequence[PerLayer]:
        """For each layer, a row of a second table and a projection of the first."""
        config, backend, dtype = self.config, self.compute.backend, self.compute.dtype
        if not (width := config.layers[0].per_layer_width):
            return [None] * len(config.layers)
        own, shape = params["per_layer"], (len(tokens), len(config.layers), width)
        looked_up = backend.embed(own["embedding"], tokens, dtype).reshape(shape) * width**0.5
        projected = (
            backend.linear(embedded, own["kernel"], dtype).reshape(shape) * config.width**-0.5
        )
        projected = backend.rms_norm(projected, own["norm"]["scale"], config.norm_epsilon)
        return jnp.unstack((looked_up + projected) * 0.5**0.5, axis=1)

    @jax.named_scope("lm_head")
    def logits(
        self,
        params: PyTree[Array],
        final: Float[Array, "*tokens width"],
        used: Int[Array, ""] | None = None,
        only_argmax: Bool[Array, ""] | None = None,
    ) -> Logits:
        """Past the first `used` tokens, the logits may hold anything.

        With `only_argmax`, all but a token's largest may be anything below it.
        """
        backend, matrix = self.compute.backend, params["lm_head"]["kernel"]
        if only_argmax is None:
            values = backend.linear(final, matrix, jnp.float32, used)
        else:
            values = backend.linear_for_argmax(final, matrix, used, only_argmax)
        if cap := self.config.logit_cap:
            values = cap * jnp.tanh(values / cap)
        tokens = jnp.arange(values.shape[-1])
        if self.compute.shards == 1:
            return Logits(values, tokens)
        tokens += lax.axis_index(MODEL) * len(tokens)
        return Logits(jnp.where(tokens < self.config.vocab_size, values, -jnp.inf), tokens, MODEL)

    def new_pool(self, shape: CacheShape, is_scheduled: bool = False) -> tuple[LayerCache, ...]:
        """`is_scheduled`: for the engine's target, whose windows give their old pages back."""
        layers = self.config.layers
        return tuple(new_layer_cache(spec, self.compute, shape, is_scheduled) for spec in layers)

    def new_caches(self, rows: int, length: int) -> tuple[LayerCache, ...]:
        """For passes outside the engine. They have their tables."""
        shape, table = consecutive_pages(rows, length, self.compute.backend.attention.page_size)
        return with_tables(self.new_pool(shape), table, table)
