"""Drafts copied from the text so far (prompt lookup). It needs no training."""

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from specformer_jax.drafters.base import Drafter, DrafterSettings, DraftStep, Text
from specformer_jax.drafters.layers.matching import (
    LONGEST_MATCH,
    best_match,
    extend_matches,
    find_matches,
)
from specformer_jax.models.loader import TargetModel
from specformer_jax.sampling.sampler import Draft

# A guess at how often a match of each length goes on rightly. `auto` calibrates it as it runs.
CONFIDENCE = (0.01, 0.25, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.9)


class Lookup(Drafter):
    def begin(self, state: PyTree, text: Text, k: int) -> tuple[PyTree, PyTree]:
        return state, find_matches(text.tokens, text.tail(LONGEST_MATCH))

    def draft(self, state: PyTree, carry: PyTree, step: DraftStep) -> tuple[Draft, PyTree, PyTree]:
        tokens = step.text.tokens
        has_successor = jnp.arange(tokens.shape[1]) < step.text.length[:, None] - 1
        source, length = best_match(carry, has_successor)
        draft = Draft(tokens[jnp.arange(len(source)), source + 1], jnp.array(CONFIDENCE)[length])
        return draft, state, extend_matches(carry, tokens, draft.token)


class _LookupSource:
    settings = DrafterSettings(kind="lookup", depth=16)

    def bind(self, model: TargetModel) -> tuple[Drafter, PyTree[Array]]:
        return Lookup(self.settings, model.config, model.compute), {}


LOOKUP = _LookupSource()
