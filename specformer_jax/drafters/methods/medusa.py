"""Medusa (Cai et al., arXiv:2401.10774): one small head for each draft position.

Its drafts are verified by exact match, since its "typical acceptance" is not lossless. The heads
share the target model's frozen LM head, where the paper trains a copy for each.
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from specformer_jax.drafters.base import DraftStep, Observation, Score, Text, TrainedDrafter
from specformer_jax.drafters.losses import cross_entropy, decayed_sum, label_log_probs
from specformer_jax.drafters.training_batch import TrainingBatch
from specformer_jax.models.layers.basic import Dense
from specformer_jax.models.vocabulary import Logits
from specformer_jax.sampling.sampler import Draft

DECAY = 0.8


class Medusa(TrainedDrafter):
    @property
    def aux_layers(self) -> tuple[int, ...]:
        return (len(self.target.layers),)

    def setup(self) -> None:
        features = self.settings.depth * self.spec.width
        self.heads = Dense(features, self.compute, kernel_init=nn.initializers.zeros)

    def predict(self, h: Float[Array, "rows width"], k: int) -> Logits:
        """`h + silu(W_j h)` for the first `k` heads, as logits."""
        h = h.astype(self.compute.dtype)
        projected = self.heads(h).reshape(len(h), self.settings.depth, -1)
        return self.lm_head(h[:, None] + nn.silu(projected[:, :k]))

    # Decoding. The state is the target model's final state at the last observed position.

    @nn.nowrap
    def new_state(self, slots: int, pages: int) -> PyTree:
        return jnp.zeros((slots, self.spec.width), self.compute.dtype)

    def observe(self, state: PyTree, seen: Observation) -> PyTree:
        return seen.at_last(seen.hidden_states)[:, 0]

    def begin(self, state: PyTree, text: Text, k: int) -> tuple[PyTree, PyTree]:
        return state, self.predict(state, k).values

    def draft(self, state: PyTree, carry: PyTree, step: DraftStep) -> tuple[Draft, PyTree, PyTree]:
        return step.sample(Logits(carry[:, step.number], self.vocabulary)), state, carry

    # Training.

    def encode(self, batch: TrainingBatch) -> PyTree:
        return ()

    def score(
        self, encoded: PyTree, batch: TrainingBatch, anchors: Int[Array, " anchors"]
    ) -> Score:
        targets = batch.targets(anchors, self.settings.depth)
        logits = self.predict(batch.hidden_states[anchors, 0], self.settings.depth)
        labels = self.column_of(targets.tokens)[..., None]
        losses = cross_entropy(label_log_probs(logits.values, labels))
        return Score(decayed_sum(losses * targets.valid, DECAY), logits.best(logits.values))
