"""What HASS and EAGLE-3 share: one decoder layer that drafts by feeding on its own output.

From anchor `t`, step 0 reads the target model's features at `t` with token `t + 1`. Step `j` stands
at position `t + j`, and reads the output of step `j - 1` with token `t + 1 + j`.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from specformer_jax.drafters.base import DraftStep, Observation, Text, TrainedDrafter
from specformer_jax.drafters.layers.attention import attend_with_own
from specformer_jax.drafters.training_batch import TrainingBatch
from specformer_jax.models.layers.attention import Attention, new_cache
from specformer_jax.models.layers.basic import RMSNorm, SwiGLU, weight
from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import AttentionMetadata, KVCache
from specformer_jax.sampling.sampler import Draft

Features = Float[Array, "*rows width"]
Groups = Float[Array, "*rows groups width"]
Tokens = Int[Array, "*rows"]


class Entry(NamedTuple):
    """A position on its way into the attention."""

    residual: Features
    query: Float[Array, "*rows heads dim"]
    key: Float[Array, "*rows kv_heads dim"]
    value: Float[Array, "*rows kv_heads dim"]


class LayerState(NamedTuple):
    cache: KVCache
    # Of the last observed position, which step 0 reads.
    features: Float[Array, "slot width"]


class Standardise(nn.Module):
    """Gives each group zero mean and unit size, by statistics that training leaves alone.

    A target model's states differ in size by orders of magnitude. A linear layer that follows could
    absorb this map, so it is only a better start.
    """

    @nn.compact
    def fit(self, x: Float[Array, "time groups width"], wanted: Bool[Array, " time"]) -> None:
        """Does nothing once the statistics exist."""

        def average(y: Array) -> Array:
            return jnp.mean(y, axis=0, dtype=jnp.float32, where=wanted[:, None, None])

        mean = weight(self, "mean", lambda *_: average(x))
        weight(self, "scale", lambda *_: lax.rsqrt(average((x - mean) ** 2).mean(axis=-1) + 1e-8))

    def __call__(self, x: Groups) -> Groups:
        mean, scale = self._statistics()
        return ((x - mean) * scale).astype(x.dtype)

    def undo(self, x: Groups) -> Groups:
        mean, scale = self._statistics()
        return (x / scale + mean).astype(x.dtype)

    def _statistics(self) -> tuple[Array, Array]:
        stored = lax.stop_gradient(self.variables["params"])
        return stored["mean"], stored["scale"][:, None]


class Autoregressive(TrainedDrafter):
    def setup(self) -> None:
        spec, compute = self.spec, self.compute
        self.attention = Attention(spec, compute)
        self.mlp_norm = RMSNorm(spec.norm_epsilon, compute)
        self.mlp = SwiGLU(spec.width, spec.mlp_width, compute)

    # What a kind defines.

    def features(self, hidden_states: Groups) -> Features:
        """What step 0 reads."""
        raise NotImplementedError

    def read(self, features: Features, tokens: Tokens) -> tuple[Features, Float[Array, "*rows in"]]:
        """The layer's residual, and the input of its attention."""
        raise NotImplementedError

    def logits(self, output: Features) -> Logits:
        raise NotImplementedError

    # The layer, on either side of its attention.

    def enter(self, features: Features, tokens: Tokens, positions: Int[Array, "*rows"]) -> Entry:
        residual, x = self.read(features.astype(self.compute.dtype), tokens)
        rotation = self.spec.rope.at(positions, self.spec.head_dim)
        return Entry(residual, *self.attention.project(x, rotation))

    def leave(self, residual: Features, mixed: Float[Array, "*rows heads dim"]) -> Features:
        x = residual + self.attention.combine(mixed)
        return x + self.mlp(self.mlp_norm(x))

    # Decoding.

    @nn.nowrap
    def new_state(self, slots: int, capacity: int) -> PyTree:
        features = jnp.zeros((slots, self.spec.width), self.compute.dtype)
        return LayerState(new_cache(self.spec, self.compute, slots, capacity), features)

    def observe(self, state: PyTree, seen: Observation) -> PyTree:
        features = self.features(seen.hidden_states).astype(self.compute.dtype)
        entry = self.enter(features, seen.next_tokens, seen.positions)
        keys, values = map(seen.metadata.to_rows, (entry.key, entry.value))
        cache = self.compute.backend.write(state.cache, keys, values, seen.metadata)
        return LayerState(cache, seen.at_last(features))

    def begin(self, state: PyTree, text: Text, k: int) -> tuple[PyTree, PyTree]:
        return state, state.features

    def draft(self, state: PyTree, carry: PyTree, step: DraftStep) -> tuple[Draft, PyTree, PyTree]:
        output, state = self.advance(state, carry, step)
        return step.sample(self.logits(output)), state, output

    def advance(
        self, state: LayerState, features: Features, step: DraftStep
    ) -> tuple[Features, LayerState]:
        """Later steps write past the observed positions, where `observe` will overwrite them."""
        backend = self.compute.backend
        metadata = AttentionMetadata.causal(step.text.length - 2 + step.number, 1)
        entry = self.enter(features[:, None], step.previous[:, None], metadata.index)
        cache = backend.write(state.cache, entry.key, entry.value, metadata)
        output = self.leave(entry.residual, backend.attend(entry.query, cache, metadata))
        return output[:, 0], state._replace(cache=cache)

    # Training.

    def encode(self, batch: TrainingBatch) -> PyTree:
        return self.enter(self.features(batch.hidden_states), batch.next_tokens, batch.positions)

    def unroll(
        self, context: Entry, batch: TrainingBatch, anchors: Int[Array, " anchors"], detach: bool
    ) -> list[Features]:
        """Each step's output, on the true tokens.

        A step sees step 0's keys up to its anchor, and of later steps only its own anchor's.
        """
        previous = batch.targets(anchors, self.settings.depth).previous
        entry, mask = jax.tree.map(lambda x: x[anchors], context), batch.sees(anchors)
        outputs: list[Features] = []
        own: list[tuple[Array, Array]] = []
        for j in range(self.settings.depth):
            if j:
                features = lax.stop_gradient(outputs[-1]) if detach else outputs[-1]
                entry = self.enter(features, previous[:, j], batch.positions[anchors] + j)
                own.append((entry.key, entry.value))
            mixed = attend_with_own(entry.query, context.key, context.value, mask, own)
            outputs.append(self.leave(entry.residual, mixed))
        return outputs
