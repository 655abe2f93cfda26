"""A checkpoint's own multi-token prediction layer, as Qwen3.5 has it.

At position `t` it reads the target's final state and token `t + 1`, and predicts token `t + 2`.
"""

from dataclasses import replace
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from specformer_jax.drafters.base import Drafter, DrafterSettings, DraftStep, Observation, Text
from specformer_jax.drafters.frozen_embeddings import frozen_embeddings
from specformer_jax.drafters.placement import place_weights
from specformer_jax.errors import SpecformerError, setting
from specformer_jax.models.config import LayerSpec, ModelConfig
from specformer_jax.models.layers.attention import new_cache
from specformer_jax.models.layers.basic import Dense, RMSNorm
from specformer_jax.models.layers.decoder import apply_layer
from specformer_jax.models.loader import ModelSource, TargetModel
from specformer_jax.models.vocabulary import Logits
from specformer_jax.models.weights import Weight, layer_weights, norm_weight
from specformer_jax.ops import AttentionMetadata, KVCache
from specformer_jax.sampling.sampler import Draft


class MtpState(NamedTuple):
    cache: KVCache
    # The layer's output at the last observed position, which gives the first draft.
    output: Float[Array, "slot width"]


class Mtp(Drafter):
    @property
    def aux_layers(self) -> tuple[int, ...]:
        return (len(self.target.layers),)

    @nn.nowrap
    def new_state(self, slots: int, pages: int) -> PyTree:
        cache = new_cache(_spec(self.target), self.compute, pages)
        return MtpState(cache, jnp.zeros((slots, self.target.width), self.compute.dtype))

    def observe(self, state: PyTree, seen: Observation) -> PyTree:
        output, cache = self(seen.hidden_states[:, 0], seen.next_tokens, state.cache, seen.metadata)
        return MtpState(cache, seen.at_last(output))

    def begin(self, state: PyTree, text: Text, k: int) -> tuple[PyTree, PyTree]:
        return state, state.output

    def draft(self, state: PyTree, carry: PyTree, step: DraftStep) -> tuple[Draft, PyTree, PyTree]:
        def advance(_: Array, inputs: tuple[Array, KVCache]) -> PyTree:
            metadata = AttentionMetadata.causal(step.text.length - 2 + step.number, 1)
            return self.clone().apply(self.variables, inputs[0], step.previous, inputs[1], metadata)

        # A loop of at most one turn, since XLA would copy the cache for a conditional.
        turns = jnp.minimum(step.number, 1)
        output, cache = lax.fori_loop(0, turns, advance, (carry, state.cache))
        frozen = self.variables["frozen"]
        values = self.compute.backend.linear(output, frozen["lm_head"], jnp.float32)
        return step.sample(Logits(values, frozen["tokens"])), state._replace(cache=cache), output

    @nn.compact
    def __call__(
        self,
        hidden: Float[Array, "tokens width"],
        tokens: Int[Array, " tokens"],
        cache: KVCache,
        metadata: AttentionMetadata,
    ) -> tuple[Float[Array, "tokens width"], KVCache]:
        spec, compute = _spec(self.target), self.compute

        def norm(name: str, x: Array) -> Array:
            return RMSNorm(spec.norm_epsilon, compute, name=name)(x)

        table: Array = self.get_variable("frozen", "embedding")
        embedded = compute.backend.embed(table, tokens, compute.dtype)
        joined = jnp.hstack([norm("embedding_norm", embedded), norm("hidden_norm", hidden)])
        x = Dense(spec.width, compute, name="projection")(joined)
        rotation = spec.rope.at(metadata.to_flat(metadata.index), spec.head_dim)
        params = self.variables["params"]["layer"]
        x, cache = apply_layer(spec, compute, params, x, rotation, cache, metadata)
        return norm("norm", x), cache


class _MtpSource:
    settings = DrafterSettings(kind="mtp", depth=8)

    def is_in(self, model: ModelSource) -> bool:
        names = (name for weight in _weights(_spec(model.config)) for name in weight.tensors)
        return model.config.is_recurrent and all(name in model.checkpoint for name in names)

    def check_family(self, name: str, config: ModelConfig) -> None:
        """What can be said before the weights are downloaded."""
        if not config.is_recurrent:
            raise _missing_from(name)

    def bind(self, model: TargetModel) -> tuple[Drafter, PyTree[Array]]:
        if not self.is_in(model):
            raise _missing_from(model.name)
        compute, shards = replace(model.compute, shards=1), model.compute.shards
        weights = place_weights(model, model.checkpoint, _weights(_spec(model.config)), compute)
        frozen = frozen_embeddings(model, np.arange(model.config.vocab_size), compute, shards)
        variables = {"params": weights, "frozen": frozen}
        return Mtp(self.settings, model.config, compute), variables


MTP = _MtpSource()


def _missing_from(name: str) -> SpecformerError:
    return SpecformerError(
        f"{name} has no multi-token layer: that takes a Qwen3.5 checkpoint with its mtp.* tensors. "
        f"Leave {setting('head')} out for the best drafter that it has."
    )


def _spec(target: ModelConfig) -> LayerSpec:
    return replace(target.layers[-1], delta_net=None)


def _weights(spec: LayerSpec) -> list[Weight]:
    return [
        norm_weight(spec, "embedding_norm", "mtp.pre_fc_norm_embedding"),
        norm_weight(spec, "hidden_norm", "mtp.pre_fc_norm_hidden"),
        Weight("projection/kernel", {"mtp.fc.weight": (spec.width, 2 * spec.width)}),
        *layer_weights(spec, "layer", "mtp.layers.0"),
        norm_weight(spec, "norm", "mtp.norm"),
    ]
