"""A chain of drafts for each row, as long as it pays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from specformer_jax.drafters.base import Drafter, DraftStep
from specformer_jax.engine.speculation.budget import DraftBudget, bin_weights
from specformer_jax.engine.speculation.copies import Copies, likelier
from specformer_jax.engine.speculation.memory import Table
from specformer_jax.engine.state import NO_TOKEN, BatchState
from specformer_jax.models.vocabulary import Logits
from specformer_jax.sampling.penalties import DraftedText, penalise_draft
from specformer_jax.sampling.sampler import LOGIT_ERROR, Draft, sample_draft

# The drafter rests while every row's whole chain can be copied with this mean confidence.
SURE = 0.93
# In tokens, for which it is worth looking for one more copy.
MIN_GAIN = 0.02
# The least chance at which a guess is worth its place in a draft model's pass.
LIKELY = 0.09


class Chains(NamedTuple):
    # `NO_TOKEN` from where drafting stopped.
    drafts: Int[Array, "rows k"]
    # As its source gave it.
    confidence: Float[Array, "rows k"]
    # The chance that verifying a draft gains a token, by the calibrated confidences up to it.
    cumulative_acceptance: Float[Array, "rows k"]

    @classmethod
    def empty(cls, rows: int, k: int) -> "Chains":
        zeros = jnp.zeros((rows, k), jnp.float32)
        return cls(jnp.full((rows, k), NO_TOKEN, jnp.int32), zeros, zeros)


class _Growing(NamedTuple):
    drafted: Int[Array, ""]
    previous: Int[Array, " rows"]
    cumulative_acceptance: Float[Array, " rows"]
    # The product of the confidences as they were given, up to the row's end.
    sureness: Float[Array, " rows"]
    has_ended: Bool[Array, " rows"]
    chains: Chains
    copies: Copies | None


@dataclass(frozen=True)
class Drafting:
    """Each draft is the likeliest of the drafter's, the copies' and the memory's.

    Without a budget every chain has `k` drafts. A chain begins with its `forced` tokens.
    """

    drafter: Drafter
    variables: PyTree[Array]
    memory: Table | None
    batch: BatchState
    k: int
    budget: DraftBudget | None
    forced: Int[Array, "rows k"] | None = None

    @jax.named_scope("draft")
    def propose(self, state: PyTree) -> tuple[Chains, Int[Array, ""], PyTree]:
        """The chains, how often the drafter drafted, and its state."""
        batch, live = self.batch, self.batch.live
        empty = _Growing(
            drafted=jnp.int32(0),
            previous=batch.text.tail(1)[:, 0],
            cumulative_acceptance=live.astype(jnp.float32),
            sureness=jnp.ones(len(live), jnp.float32),
            has_ended=~live,
            chains=Chains.empty(len(live), self.k),
            copies=None if self.memory is None else Copies.find(batch, self.k),
        )
        if self.memory is None:
            drafted, state = self._with_drafter(empty, state)
            return drafted.chains, drafted.drafted, state

        def with_drafter(_: Array, loop: tuple[_Growing, PyTree]) -> tuple[_Growing, PyTree]:
            return self._with_drafter(empty, loop[1])

        copied = self._without_drafter(empty, self._is_sure)
        # A loop of at most one turn, since XLA would copy the caches for a conditional.
        needs_drafter = 1 - self._is_sure(copied)
        drafted, state = lax.fori_loop(0, needs_drafter, with_drafter, (copied, state))
        turns = needs_drafter * drafted.drafted
        # Copies cost next to nothing, and know no depth.
        if self.budget is not None or self.k > self.drafter.settings.longest_chain:
            drafted = self._without_drafter(drafted, partial(self._pays, cost=MIN_GAIN))
        return drafted.chains, turns, state

    def _with_drafter(self, empty: _Growing, state: PyTree) -> tuple[_Growing, PyTree]:
        drafter, batch = self.drafter, self.batch
        cost = 0.0 if self.budget is None else self.budget.chain_cost
        depth = min(self.k, drafter.settings.longest_chain)

        def goes_on(loop: tuple[_Growing, PyTree, PyTree]) -> Bool[Array, ""]:
            growing = loop[0]
            pays = (growing.drafted == 0) | self._pays(growing, cost)
            return self._has_room(growing, depth) & pays

        def extend(loop: tuple[_Growing, PyTree, PyTree]) -> tuple[_Growing, PyTree, PyTree]:
            growing, state, carry = loop
            position, rival = batch.length + growing.drafted, self._copy(growing)

            def sample(logits: Logits, error: float = LOGIT_ERROR) -> Draft:
                if drafter.uses_filters:
                    text = DraftedText(batch.tokens, batch.length, growing.chains.drafts)
                    penalty = batch.sampling.repetition_penalty
                    logits = penalise_draft(logits, penalty, text, position)
                backend, filters = drafter.compute.backend, drafter.uses_filters
                draft = sample_draft(logits, batch.sampling, position, backend, filters, error)
                return likelier(draft, rival, drafter.odds_to_overrule)

            guess = partial(self._guess, growing)
            step = DraftStep(batch.text, growing.drafted, growing.previous, sample, guess)
            draft, state, carry = drafter.bind(self.variables).draft(state, carry, step)
            # Again, since not every drafter samples.
            draft = likelier(draft, rival, drafter.odds_to_overrule)
            return self._append(growing, draft), state, carry

        begun = drafter.bind(self.variables).begin(state, batch.text, depth)
        return lax.while_loop(goes_on, extend, (empty, *begun))[:2]

    def _without_drafter(
        self, start: _Growing, goes_on: Callable[[_Growing], Bool[Array, ""]]
    ) -> _Growing:
        return lax.while_loop(
            lambda growing: self._has_room(growing, self.k) & goes_on(growing),
            lambda growing: self._append(growing, self._copy(growing)),
            start,
        )

    def _copy(self, growing: _Growing) -> Draft:
        """The likeliest draft that needs no drafter."""
        draft = Draft(growing.previous, jnp.full(len(growing.previous), -1.0))
        if growing.copies is not None and self.memory is not None:
            draft = growing.copies.draft(self.memory)
        if self.forced is None:
            return draft
        token = self.forced[:, growing.drafted]
        return likelier(draft, Draft(token, jnp.where(token == NO_TOKEN, -2.0, 1.0)))

    def _guess(self, start: _Growing, count: int) -> Int[Array, "rows count"]:
        """A chain's last draft is no guess, since nothing is drafted after it."""

        def is_likely(growing: _Growing) -> Bool[Array, ""]:
            is_near = growing.drafted <= start.drafted + count
            return is_near & ((growing.sureness >= LIKELY) & ~growing.has_ended).any()

        end = self._without_drafter(
            start._replace(sureness=jnp.ones_like(start.sureness)), is_likely
        )
        index = start.drafted + jnp.arange(count)
        return jnp.where(index < end.drafted - 1, end.chains.drafts.take(index, 1), NO_TOKEN)

    def _append(self, growing: _Growing, draft: Draft) -> _Growing:
        target, number = self.drafter.target, growing.drafted
        # Even a broken drafter only costs time: the cache never sees an impossible token.
        token = jnp.clip(draft.token, 0, target.vocab_size - 1)
        confidence = jnp.nan_to_num(draft.confidence).clip(0, 1)
        # The target would give a row's last token anyway.
        is_last = target.is_end(token) | (self.batch.length + number + 1 >= self.batch.limit)
        cumulative = growing.cumulative_acceptance
        if self.budget is not None:
            rate = (bin_weights(confidence) * self.budget.calibration).sum(axis=-1).clip(0, 1)
            cumulative *= jnp.where(is_last, 0, rate)
        columns = zip(growing.chains, (token, confidence, cumulative), strict=True)
        return _Growing(
            drafted=number + 1,
            previous=token,
            cumulative_acceptance=cumulative,
            sureness=growing.sureness * jnp.where(growing.has_ended, 1, confidence),
            has_ended=growing.has_ended | is_last,
            chains=Chains._make(whole.at[:, number].set(new) for whole, new in columns),
            copies=growing.copies and growing.copies.after(token),
        )

    def _has_room(self, growing: _Growing, most: int) -> Bool[Array, ""]:
        return growing.drafted < (most if self.budget is None else self.budget.chain.clip(max=most))

    def _is_sure(self, growing: _Growing) -> Bool[Array, ""]:
        return (growing.sureness >= SURE**self.k).all()

    def _pays(self, growing: _Growing, cost: Float[Array, ""] | float) -> Bool[Array, ""]:
        if self.budget is None:
            return jnp.bool(True)
        drafted = growing.drafted * self.batch.live.sum()
        return self.budget.pays_to_go_on(growing.cumulative_acceptance, drafted, cost)
