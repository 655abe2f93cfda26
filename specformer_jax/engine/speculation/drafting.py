"""A chain of drafts for each row, as long as it pays."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from specformer_jax.drafters.base import Drafter, DraftStep
from specformer_jax.engine.speculation.budget import DraftBudget, bin_weights
from specformer_jax.engine.state import NO_TOKEN, BatchState
from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import AttentionMetadata
from specformer_jax.sampling.penalties import penalise
from specformer_jax.sampling.sampler import LOGIT_ERROR, Draft, sample_draft


class Chains(NamedTuple):
    # `NO_TOKEN` from where drafting stopped.
    drafts: Int[Array, "rows k"]
    # As the drafter gave it.
    confidence: Float[Array, "rows k"]
    # The chance that verifying a draft gains a token, by the calibrated confidences up to it.
    cumulative_acceptance: Float[Array, "rows k"]

    @classmethod
    def empty(cls, rows: int, k: int) -> "Chains":
        zeros = jnp.zeros((rows, k), jnp.float32)
        return cls(jnp.full((rows, k), NO_TOKEN, jnp.int32), zeros, zeros)


class _Loop(NamedTuple):
    drafted: Int[Array, ""]
    previous: Int[Array, " rows"]
    cumulative_acceptance: Float[Array, " rows"]
    chains: Chains
    state: PyTree
    carry: PyTree


@jax.named_scope("draft")
def propose(
    drafter: Drafter,
    variables: PyTree[Array],
    state: PyTree,
    batch: BatchState,
    k: int,
    budget: DraftBudget | None,
    forced: Int[Array, "rows k"] | None = None,
) -> tuple[Chains, PyTree]:
    """Without a budget every chain has `k` drafts. A chain begins with its `forced` tokens."""
    text, target = batch.text, drafter.target

    def goes_on(loop: _Loop) -> Bool[Array, ""]:
        if budget is None:
            return loop.drafted < k
        pays = (loop.drafted == 0) | budget.pays_to_go_on(loop.cumulative_acceptance)
        return (loop.drafted < k) & (loop.drafted < budget.chain) & pays

    def extend(loop: _Loop) -> _Loop:
        position = batch.length + loop.drafted

        def unless_forced(draft: Draft) -> Draft:
            if forced is None:
                return draft
            sure = Draft(forced[:, loop.drafted], jnp.ones_like(draft.confidence))
            return jax.tree.map(partial(jnp.where, sure.token == NO_TOKEN), draft, sure)

        def sample(logits: Logits, error: float = LOGIT_ERROR) -> Draft:
            if drafter.uses_filters:
                tokens = partial(batch.followed_by, loop.chains.drafts)
                read = AttentionMetadata.causal(position - 1, 1)
                logits = penalise(logits, batch.sampling.repetition_penalty, tokens, read)
            backend, filters = drafter.compute.backend, drafter.uses_filters
            draft = sample_draft(logits, batch.sampling, position, backend, filters, error)
            return unless_forced(draft)

        step = DraftStep(text, loop.drafted, loop.previous, sample)
        draft, state, carry = drafter.bind(variables).draft(loop.state, loop.carry, step)
        draft = unless_forced(draft)  # Not every drafter samples.
        # Even a broken drafter only costs time: the cache never sees an impossible token.
        token = jnp.clip(draft.token, 0, target.vocab_size - 1)
        confidence, cumulative_acceptance = (
            jnp.nan_to_num(draft.confidence).clip(0, 1),
            loop.cumulative_acceptance,
        )
        if budget is not None:
            # The target would give a row's last token anyway.
            is_last = target.is_end(token) | (position + 1 >= batch.limit)
            rate = (bin_weights(confidence) * budget.calibration).sum(axis=-1).clip(0, 1)
            cumulative_acceptance *= jnp.where(is_last, 0, rate)
        columns = zip(loop.chains, (token, confidence, cumulative_acceptance), strict=True)
        chains = Chains._make(whole.at[:, loop.drafted].set(new) for whole, new in columns)
        return _Loop(loop.drafted + 1, token, cumulative_acceptance, chains, state, carry)

    begun = drafter.bind(variables).begin(state, text, k)
    empty, alive = Chains.empty(len(batch.live), k), batch.live.astype(jnp.float32)
    end = lax.while_loop(
        goes_on, extend, _Loop(jnp.int32(0), text.tail(1)[:, 0], alive, empty, *begun)
    )
    return end.chains, end.state
