"""Drafts that need no model: copied from the text or the prediction, or recalled from memory."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from specformer_jax.drafters.layers.matching import followed_by, longest_match
from specformer_jax.engine.speculation.memory import LONGEST_NGRAM, Table, recall
from specformer_jax.engine.state import NO_TOKEN, BatchState
from specformer_jax.sampling.sampler import Draft

# How often a copy goes on rightly after a match of so many tokens. Between them it is linear.
MATCH_LENGTHS = (0, 1, 2, 3, 4, 8, 16, 32)
TEXT_CONFIDENCE = (0, 0.23, 0.42, 0.58, 0.66, 0.78, 0.88, 0.98)
PREDICTION_CONFIDENCE = (0, 0.3, 0.55, 0.7, 0.8, 0.92, 0.97, 0.99)
_CONFIDENCE = np.array(
    [
        np.interp(range(LONGEST_NGRAM + 1), MATCH_LENGTHS, confidence)
        for confidence in (TEXT_CONFIDENCE, PREDICTION_CONFIDENCE)
    ]
)


class Copies(NamedTuple):
    """Where a chain stands in each source. A step looks for its place in the text only once."""

    scope: UInt32[Array, "rows 2"]
    # The last tokens of the text and the chain.
    tail: Int[Array, "rows longest"]
    # In the text and in the prediction: what comes next, and how many tokens before it match.
    following: Int[Array, "rows 2 k"]
    matched: Int[Array, "rows 2"]

    @classmethod
    def find(cls, batch: BatchState, k: int) -> Self:
        tokens, tail, sources = batch.tokens, batch.text.tail(LONGEST_NGRAM), batch.sources
        end, capacity = batch.length, jnp.full_like(batch.length, tokens.shape[1])
        # Of equal matches: the latest in the text, and in the prediction the one nearest to where
        # an answer without edits would stand.
        start = capacity - sources.prediction_length
        unedited = start + end - sources.prompt_length
        spans = jnp.array([(jnp.ones_like(end), end, end), (start, capacity, unedited)])
        (own, predicted), matched = lax.map(lambda span: longest_match(tokens, tail, *span), spans)
        # A copy that reaches the text's end goes on with itself.
        own = own[:, None] + jnp.arange(k) % jnp.maximum(end - own, 1)[:, None]
        index = jnp.hstack([own, predicted[:, None] + jnp.arange(k)])
        following = jnp.take_along_axis(tokens, index, axis=1, mode="fill", fill_value=NO_TOKEN)
        return cls(sources.scope, tail, following.reshape(-1, 2, k), matched.T)

    def draft(self, memory: Table) -> Draft:
        return _likeliest_source(self, memory)

    def after(self, token: Int[Array, " rows"]) -> Self:
        matched = jnp.minimum(self.matched + 1, LONGEST_NGRAM)
        return self._replace(
            tail=followed_by(self.tail, token),
            following=jnp.roll(self.following, -1, axis=-1),
            matched=jnp.where(self.following[..., 0] == token[:, None], matched, 0),
        )


def likelier(first: Draft, second: Draft, odds: float = 1.0) -> Draft:
    """Where their tokens differ, the second needs so many times the odds of the first."""
    handicap = jnp.where(first.token == second.token, 0, (odds - 1) * (1 - second.confidence))
    is_first = first.confidence * (1 + handicap) > second.confidence
    return jax.tree.map(lambda x, y: jnp.where(is_first, x, y), first, second)


@jax.jit  # Traced once, for a quicker start.
def _likeliest_source(copies: Copies, memory: Table) -> Draft:
    tokens = copies.following[..., 0]
    confidence: Float[Array, "rows 2"] = jnp.float32(_CONFIDENCE)[np.arange(2), copies.matched]
    own, predicted = map(Draft, tokens.T, jnp.where(tokens == NO_TOKEN, 0, confidence).T)
    return likelier(recall(memory, copies.scope, copies.tail), likelier(own, predicted))
