"""A pointer into the text so far, mixed with a drafter's own softmax.

A position scores by how well its key fits the query, how long a match ends there and how recent
it is. A sentinel in the same softmax holds the share of the draft vocabulary (Merity et al.,
arXiv:1609.07843). So a token outside that vocabulary can still be drafted.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specformer_jax.drafters.base import Text
from specformer_jax.drafters.layers.matching import (
    LONGEST_MATCH,
    Tail,
    best_match,
    extend_matches,
    find_matches,
    followed_by,
    longest_match,
    matches_from,
)
from specformer_jax.drafters.losses import label_log_probs
from specformer_jax.drafters.training_batch import TrainingBatch
from specformer_jax.models.compute import Compute
from specformer_jax.models.layers.basic import Dense
from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import Backend, TokenCache
from specformer_jax.ops.attention.xla import MASKED

KEY_WIDTH = 59  # With the five weights below, one query is 64 wide.
# Where the sentinel's score and the weights of the four features start: a fair guess untrained.
INITIAL_WEIGHTS = (4.0, 1.0, 2.0, 1.0, -0.7)
SMALLEST_PROBABILITY = 1e-9
LATEST_POSITIONS = 1023


class Sources(NamedTuple):
    """The positions that a row may copy from, for one draft or for all of them."""

    successors: Int[Array, "#rows 1 length"]
    # How far each lies behind the anchor. Negative where it is not visible.
    distance: Int[Array, "rows 1 length"]
    matches: Int[Array, "rows drafts length"]

    @classmethod
    def of_batch(cls, batch: TrainingBatch, anchors: Int[Array, " rows"], depth: int) -> "Sources":
        tokens, index = batch.tokens[None], jnp.arange(len(batch.tokens))
        recent = anchors[:, None] + jnp.arange(2 - LONGEST_MATCH, depth + 1)
        recent = batch.tokens[jnp.clip(recent, 0, len(index) - 1)]
        matches = [find_matches(tokens, recent[:, :LONGEST_MATCH])]
        for token in recent[:, LONGEST_MATCH:].T:
            matches.append(extend_matches(matches[-1], tokens, token))
        distance = jnp.where(batch.sees(anchors), anchors[:, None] - index, -1)
        within_sequence = jnp.minimum(jnp.stack(matches, axis=1), batch.positions + 1)
        return cls(batch.next_tokens[None, None], distance[:, None], within_sequence)

    @property
    def is_visible(self) -> Bool[Array, "rows 1 length"]:
        return self.distance >= 0

    def token_at(self, position: Int[Array, "rows drafts"]) -> Int[Array, "rows drafts"]:
        return jnp.take_along_axis(self.successors, position[..., None], axis=-1)[..., 0]

    def candidate(self) -> tuple[Int[Array, "rows drafts"], Int[Array, "rows drafts"]]:
        """The token after the longest and latest match, and that match's length."""
        position, length = best_match(self.matches, self.is_visible)
        return self.token_at(position), length


class CopyWindow(NamedTuple):
    """What the pointer sees in decoding: the latest positions, and the best match before them.

    So a draft costs about the same in any context, and can still copy from anywhere.
    """

    tail: Tail
    # The first is that of the earlier match.
    positions: Int[Array, "rows window"]
    earlier_length: Int[Array, " rows"]
    keys: Float[Array, "rows window key"]

    @classmethod
    def of(cls, text: Text, keys: TokenCache) -> "CopyWindow":
        """For the first draft. `after` gives that of the next."""
        count = min(LATEST_POSITIONS, text.tokens.shape[1] - 1)
        earliest = jnp.maximum(text.length[:, None] - 1 - count, 0)
        positions = (earliest + jnp.arange(-1, count)).clip(min=0)
        latest = cls(text.tail(LONGEST_MATCH), positions, text.length * 0, keys.read(positions))
        return latest._with_earlier_match(text, keys)

    def after(self, text: Text, keys: TokenCache, draft: Int[Array, " rows"]) -> "CopyWindow":
        return self._replace(tail=followed_by(self.tail, draft))._with_earlier_match(text, keys)

    def sources(self, text: Text) -> Sources:
        earliest, count = self.positions[:, 1], self.positions.shape[1] - 1
        latest = matches_from(text.tokens, self.tail, earliest, count)
        matches = jnp.hstack([self.earlier_length[:, None], latest])
        successors = jnp.take_along_axis(text.tokens, self.positions + 1, axis=1, mode="clip")
        distance = text.length[:, None] - 2 - self.positions
        distance = distance.at[:, 0].set(jnp.where(earliest > 0, distance[:, 0], -1))
        return Sources(successors[:, None], distance[:, None], matches[:, None])

    def _with_earlier_match(self, text: Text, keys: TokenCache) -> "CopyWindow":
        end = self.positions[:, 1] + 1
        successor, length = longest_match(text.tokens, self.tail, jnp.ones_like(end), end, end)
        position = (successor - 1).clip(min=0)
        return self._replace(
            positions=self.positions.at[:, 0].set(position),
            earlier_length=length,
            keys=self.keys.at[:, :1].set(keys.read(position[:, None])),
        )


class Mixture(NamedTuple):
    own: Logits
    own_share: Float[Array, "rows drafts 1"]
    copied: Float[Array, "rows drafts length"]
    sources: Sources
    backend: Backend

    def copied_mass(self, tokens: Int[Array, "rows drafts n"]) -> Float[Array, "rows drafts n"]:
        same = tokens[..., None] == self.sources.successors[:, :, None]
        return jnp.where(same, self.copied[:, :, None], 0).sum(axis=-1)

    def probs(
        self, tokens: Int[Array, "rows drafts n"], columns: Int[Array, "rows drafts n"]
    ) -> Float[Array, "rows drafts n"]:
        """Never zero. `columns` holds each token's place in the draft vocabulary."""
        own = jnp.exp(label_log_probs(self.own.values, columns))
        return self.own_share * own + self.copied_mass(tokens) + SMALLEST_PROBABILITY

    def logits(self, columns: Int[Array, "#rows 1 length"]) -> Logits:
        """Over the draft vocabulary and the likeliest copy outside it.

        `columns` holds each successor's place in that vocabulary.
        """
        rows, drafts, size = self.own.values.shape
        probs = self.own_share * self.backend.softmax(self.own.values)
        where = (jnp.arange(rows)[:, None, None], jnp.arange(drafts)[:, None], columns)
        probs = probs.at[where].add(self.copied, mode="drop")
        outside = jnp.where(columns == size, self.copied, 0)
        best_outside = self.sources.token_at(outside.argmax(axis=-1))[..., None]
        mass = jnp.where(best_outside == self.sources.successors, outside, 0).sum(-1, keepdims=True)
        tokens = jnp.concatenate(
            [jnp.broadcast_to(self.own.tokens, probs.shape), best_outside], axis=-1
        )
        return Logits(jnp.log(jnp.concatenate([probs, mass], axis=-1)), tokens)


class Pointer(nn.Module):
    compute: Compute

    def setup(self) -> None:
        self.key = Dense(KEY_WIDTH, self.compute)
        self.query = Dense(KEY_WIDTH + len(INITIAL_WEIGHTS), self.compute, use_bias=True)

    def keys(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows key"]:
        return self.key(x)

    def __call__(
        self,
        x: Float[Array, "rows drafts width"],
        own: Logits,
        keys: Float[Array, "*#rows length key"],
        sources: Sources,
    ) -> Mixture:
        query, weights = jnp.split(self.query(x), [KEY_WIDTH], axis=-1)
        weights = weights.astype(jnp.float32) / 4 + jnp.array(INITIAL_WEIGHTS)
        sentinel, *feature_weights = jnp.split(weights, len(INITIAL_WEIGHTS), axis=-1)
        best, _ = best_match(sources.matches, sources.is_visible)
        features = (
            sources.matches > 0,
            jnp.sqrt(sources.matches),
            jnp.arange(keys.shape[-2]) == best[..., None],
            jnp.log1p(jnp.maximum(sources.distance, 0)),
        )
        scores = jnp.einsum("...jd,...sd->...js", query, keys).astype(jnp.float32) * KEY_WIDTH**-0.5
        scores += sum(w * feature for w, feature in zip(feature_weights, features, strict=True))
        scores = jnp.where(sources.is_visible, scores, MASKED)
        backend = self.compute.backend
        shares = backend.softmax(jnp.concatenate([sentinel, scores], axis=-1))
        return Mixture(own, shares[..., :1], shares[..., 1:], sources, backend)
