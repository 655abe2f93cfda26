"""What a drafter learns from: packed sequences, with the target model's states and predictions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specformer_jax.ops import AttentionMetadata


class Targets(NamedTuple):
    """From anchor `t`, draft position `j` should give token `t + 2 + j`."""

    tokens: Int[Array, "anchors depth"]
    previous: Int[Array, "anchors depth"]
    # False from where the answer ends.
    valid: Bool[Array, "anchors depth"]
    likely_tokens: Int[Array, "anchors depth top"]
    likely_log_probs: Float[Array, "anchors depth top"]

    def soft_labels(self, top: int, temperature: float = 1.0) -> tuple[Array, Array]:
        """The target model's likeliest tokens, and their probabilities among themselves."""
        probs = jax.nn.softmax(self.likely_log_probs[..., :top] / temperature)
        return self.likely_tokens[..., :top], probs


class TrainingBatch(NamedTuple):
    """Several sequences laid end to end."""

    tokens: Int[Array, " time"]
    # The index at which each token's own sequence starts.
    first: Int[Array, " time"]
    # Whether the target model wrote the token.
    is_answer: Bool[Array, " time"]
    hidden_states: Float[Array, "time layers width"]
    # The target model's prediction of token `t + 1`, best first. Filled where that is an answer.
    likely_tokens: Int[Array, "time top"]
    likely_log_probs: Float[Array, "time top"]

    @property
    def positions(self) -> Int[Array, " time"]:
        return jnp.arange(len(self.tokens)) - self.first

    @property
    def next_tokens(self) -> Int[Array, " time"]:
        return jnp.roll(self.tokens, -1)

    def sees(self, queries: Int[Array, " n"], window: int | None = None) -> Bool[Array, "n time"]:
        """The causal mask, within each query's own sequence."""
        first = self.first[queries]
        if window is not None:
            first = jnp.maximum(first, queries - window + 1)
        return AttentionMetadata(queries, first[:, None]).sees(jnp.arange(len(self.tokens)))[:, 0]

    def targets(self, anchors: Int[Array, " anchors"], depth: int) -> Targets:
        index = anchors[:, None] + 1 + jnp.arange(depth + 1)
        # A sequence never starts with an answer, so a run of answers stays within one.
        written = self.is_answer.at[index].get(mode="fill", fill_value=False)
        index = jnp.minimum(index, len(self.tokens) - 1)
        return Targets(
            tokens=self.tokens[index[:, 1:]],
            previous=self.tokens[index[:, :-1]],
            valid=jnp.cumprod(written, axis=1)[:, 1:] > 0,
            likely_tokens=self.likely_tokens[index[:, :-1]],
            likely_log_probs=self.likely_log_probs[index[:, :-1]],
        )


def is_anchor(is_answer: Bool[Array, "*packs time"]) -> Bool[Array, "*packs time"]:
    """The positions that decoding may draft from: the next two tokens are the model's."""
    padded = jnp.pad(is_answer, [(0, 0)] * (is_answer.ndim - 1) + [(0, 2)])
    return padded[..., 1:-1] & padded[..., 2:]
