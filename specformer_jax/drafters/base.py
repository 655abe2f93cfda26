"""What the engine and the trainer ask of a drafter. They know none by name."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree
from pydantic import Field

from specformer_jax.drafters.training_batch import TrainingBatch
from specformer_jax.files.settings import Settings
from specformer_jax.models.compute import Compute
from specformer_jax.models.config import LayerSpec, ModelConfig
from specformer_jax.models.vocabulary import Logits

# Picks draft `j` for each row from [batch, columns] logits, with the target model's own noise.
Pick = Callable[[Logits, int | Array], Int[Array, " batch"]]


class Observation(NamedTuple):
    """Hidden states from position `start` on, each with the token that follows it.

    Only the pairs up to index `last` are true. Later ones will be observed again.
    """

    hidden_states: Float[Array, "batch time layers width"]
    next_tokens: Int[Array, "batch time"]
    start: Int[Array, " batch"]
    last: Int[Array, " batch"]

    def at_last(self, x: Float[Array, "batch time ..."]) -> Float[Array, "batch ..."]:
        return x[jnp.arange(len(x)), self.last]


class Text(NamedTuple):
    """Each row's tokens so far. The hidden states of all but the last have been observed."""

    tokens: Int[Array, "batch capacity"]
    length: Int[Array, " batch"]

    def tail(self, count: int) -> Int[Array, "batch count"]:
        """The last tokens, with the first one repeated where there are too few."""
        index = jnp.maximum(self.length[:, None] + jnp.arange(-count, 0), 0)
        return jnp.take_along_axis(self.tokens, index, axis=1)


class DrafterSettings(Settings):
    """The `head` section of a config."""

    kind: str
    depth: int = Field(4, ge=1, le=32)


class Drafter(nn.Module):
    settings: DrafterSettings
    target: ModelConfig
    compute: Compute

    Settings: ClassVar[type[DrafterSettings]] = DrafterSettings

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The target model's states that it reads, numbered as in `Transformer.__call__`."""
        return ()

    @nn.nowrap
    def new_state(self, slots: int, capacity: int) -> PyTree:
        """Arrays and `KVCache`s whose first axis is the slot."""
        return ()

    def observe(self, state: PyTree, seen: Observation) -> PyTree:
        return state

    def propose(
        self, state: PyTree, text: Text, k: int, pick: Pick
    ) -> tuple[Int[Array, "batch k"], PyTree]:
        """The `k` tokens after `text`. Caches may be written past the observed positions."""
        raise NotImplementedError


class TrainedSettings(DrafterSettings):
    # Draft over this many of the corpus's most frequent tokens. None: over all.
    vocabulary: int | None = Field(None, ge=1)


class Score(NamedTuple):
    loss: Float[Array, " anchors"]
    # What it would draft at each position if the earlier drafts were right.
    drafts: Int[Array, "anchors depth"]


class TrainedDrafter(Drafter):
    """A drafter with weights. It borrows frozen parts of the target model: see `frozen.py`."""

    Settings: ClassVar[type[DrafterSettings]] = TrainedSettings

    @property
    def spec(self) -> LayerSpec:
        """Its own layers' architecture. By default that of the target's last, without biases."""
        return replace(self.target.layers[-1], qkv_bias=False, out_bias=False, mlp_bias=False)

    def encode(self, batch: TrainingBatch) -> PyTree[Float[Array, "..."]]:
        """The work that all anchors of one packed sequence share."""
        raise NotImplementedError

    def score(
        self, encoded: PyTree, batch: TrainingBatch, anchors: Int[Array, " anchors"]
    ) -> Score:
        """Drafts from a slice of positions. Only here do logits exist."""
        raise NotImplementedError

    @property
    def vocabulary(self) -> Int[Array, " columns"]:
        return self.get_variable("frozen", "tokens")

    def column_of(self, tokens: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """Each token's place in the draft vocabulary, or that vocabulary's size if it has none."""
        return self.get_variable("frozen", "columns")[tokens]

    def embed(self, tokens: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
        table: Array = self.get_variable("frozen", "embedding")
        return self.compute.backend.embed(table, tokens, self.compute.dtype)

    def final_norm(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        scale: Array = self.get_variable("frozen", "norm")
        return self.compute.backend.rms_norm(x, scale, self.target.norm_epsilon)

    def lm_head(self, x: Float[Array, "*rows width"]) -> Logits:
        kernel: Array = self.get_variable("frozen", "lm_head")
        return Logits(self.compute.backend.linear(x, kernel, jnp.float32), self.vocabulary)
