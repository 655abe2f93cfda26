"""Drafts copied from the text so far. It needs no training."""

import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from specformer_jax.drafters.base import Drafter, DrafterSettings, Pick, Text
from specformer_jax.drafters.layers.matching import (
    LONGEST_MATCH,
    best_match,
    extend_matches,
    find_matches,
)

LOOKUP = DrafterSettings(kind="lookup", depth=16)


class Lookup(Drafter):
    def propose(
        self, state: PyTree, text: Text, k: int, pick: Pick
    ) -> tuple[Int[Array, "batch k"], PyTree]:
        has_successor = jnp.arange(text.tokens.shape[1]) < text.length[:, None] - 1
        matches = find_matches(text.tokens, text.tail(LONGEST_MATCH))
        drafts = []
        for _ in range(k):
            source, _ = best_match(matches, has_successor)
            drafts.append(text.tokens[jnp.arange(len(source)), source + 1])
            matches = extend_matches(matches, text.tokens, drafts[-1])
        return jnp.stack(drafts, axis=1), state
