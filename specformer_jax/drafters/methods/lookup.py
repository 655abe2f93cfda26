"""Drafts copied from the text so far (prompt lookup). It needs no training."""

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from specformer_jax.drafters.base import Drafter, DrafterSettings, DraftStep, Text
from specformer_jax.drafters.layers.matching import LONGEST_MATCH, followed_by, longest_match
from specformer_jax.models.loader import TargetModel
from specformer_jax.sampling.sampler import Draft

# A guess at how often a match of each length goes on rightly. `auto` calibrates it as it runs.
CONFIDENCE = (0.01, 0.25, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.9)


class Lookup(Drafter):
    def begin(self, state: PyTree, text: Text, k: int) -> tuple[PyTree, PyTree]:
        return state, text.tail(LONGEST_MATCH)

    def draft(self, state: PyTree, carry: PyTree, step: DraftStep) -> tuple[Draft, PyTree, PyTree]:
        tokens, end = step.text.tokens, step.text.length
        tail = jnp.where(step.number > 0, followed_by(carry, step.previous), carry)
        source, length = longest_match(tokens, tail, jnp.ones_like(end), end, end)
        token = tokens[jnp.arange(len(source)), source.clip(min=0)]
        return Draft(token, jnp.array(CONFIDENCE)[length]), state, tail


class _LookupSource:
    settings = DrafterSettings(kind="lookup", depth=16)

    def bind(self, model: TargetModel) -> tuple[Drafter, PyTree[Array]]:
        return Lookup(self.settings, model.config, model.compute), {}


LOOKUP = _LookupSource()
