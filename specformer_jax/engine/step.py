"""The decode step and the prefill pass: two ways to fill one flat batch.

These are pure functions of one device's share.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from specformer_jax.drafters.base import Drafter, Observation
from specformer_jax.engine.speculation.budget import DraftBudget, StepShape
from specformer_jax.engine.speculation.drafting import Chains, Drafting
from specformer_jax.engine.speculation.verification import verify
from specformer_jax.engine.state import (
    NO_TOKEN,
    BatchState,
    CacheState,
    PrefillOutput,
    Proposal,
    StepOutput,
    Weights,
)
from specformer_jax.models.mesh import DATA
from specformer_jax.models.transformer import ModelOutput, Transformer
from specformer_jax.ops import AttentionMetadata
from specformer_jax.ops.cache import CacheShape
from specformer_jax.sampling.logprobs import Logprobs, logprobs_of
from specformer_jax.sampling.penalties import Text, penalise, penalise_answer
from specformer_jax.sampling.processors import LogitsProcessors, add_bias, apply_masks
from specformer_jax.sampling.sampler import NOT_FINITE, sample

# Of one call.
MOST_STEPS = 32

_Loop = tuple[Int[Array, ""], BatchState, CacheState, StepOutput]


@dataclass(frozen=True)
class StepFunctions:
    model: Transformer
    drafter: Drafter | None

    @property
    def is_recurrent(self) -> bool:
        return self.model.config.is_recurrent or bool(self.drafter and self.drafter.is_recurrent)

    def step(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        budget: DraftBudget,
        shape: StepShape,
    ) -> tuple[BatchState, CacheState, StepOutput]:
        """Drafts, verifies in one pass, and keeps the target's own picks. `k = 0` is plain."""
        cache, proposal = self._propose(weights, cache, batch, budget, shape)
        metadata = self._lay_out(batch, proposal.verified, shape)
        return self._verify(weights, cache, batch, proposal, metadata)[:3]

    def multi_step(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        budget: DraftBudget,
        steps: Int[Array, ""],
        shape: StepShape,
    ) -> tuple[CacheState, StepOutput]:
        """Up to `steps` steps without the host. It returns when a row ends, to be refilled."""

        def goes_on(loop: _Loop) -> Bool[Array, ""]:
            done, now, _, _ = loop
            return (done < steps) & (lax.psum((now.live != batch.live).sum(), DATA) == 0)

        def advance(loop: _Loop) -> _Loop:
            done, now, view, outputs = loop
            due = budget._replace(phase=budget.phase + done)
            now, view, output = self.step(weights, view, now, due, shape)
            outputs = jax.tree.map(lambda whole, new: whole.at[done].set(new), outputs, output)
            return done + 1, now, view, outputs

        no_tokens = jnp.full((shape.rows, shape.k + 1), NO_TOKEN, jnp.int32)
        blank = StepOutput(no_tokens, no_tokens[:, 0], *Chains.empty(shape.rows, shape.k)[:2])
        outputs = jax.tree.map(lambda x: jnp.broadcast_to(x, (MOST_STEPS, *x.shape)), blank)
        start = jnp.int32(0), batch, cache.view(batch.blocks), outputs
        _, _, view, outputs = lax.while_loop(goes_on, advance, start)
        return cache.merge(view, batch.blocks), outputs

    def propose(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        budget: DraftBudget,
        forced: Int[Array, "rows k"],
        shape: StepShape,
    ) -> tuple[CacheState, Proposal]:
        """The first of a step's two calls, so that a grammar can see the drafts."""
        view, proposal = self._propose(
            weights, cache.view(batch.blocks), batch, budget, shape, forced
        )
        return cache.merge(view, batch.blocks), proposal

    def verify(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        proposal: Proposal,
        processors: LogitsProcessors,
        shape: StepShape,
    ) -> tuple[CacheState, tuple[StepOutput, Logprobs | None]]:
        """The second. The masks stand as the flat batch's tokens do, with no gaps."""
        counts = batch.live + proposal.verified
        metadata = AttentionMetadata.ragged(batch.length - 1, counts, shape.k + 1, shape.tokens)
        view = cache.view(batch.blocks)
        _, view, output, logprobs = self._verify(
            weights, view, batch, proposal, metadata, processors
        )
        return cache.merge(view, batch.blocks), (output, jax.tree.map(metadata.to_rows, logprobs))

    def prefill(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        start: Int[Array, " rows"],
        count: Int[Array, " rows"],
        processors: LogitsProcessors | None,
        chunk: int,
    ) -> tuple[CacheState, PrefillOutput]:
        """Computes `count` more tokens of each row. The rows that this completes get a token.

        Those must come first, so that the LM head can leave out the rest.
        """
        view, rows = cache.view(batch.blocks), len(start)
        metadata = AttentionMetadata.ragged(start, count, chunk, chunk)
        tokens = metadata.to_flat(jnp.take_along_axis(batch.tokens, metadata.index, 1, mode="clip"))
        output = self._forward(weights, view, tokens, metadata)

        last, is_complete = jnp.maximum(count - 1, 0), batch.live & (start + count == batch.length)
        final = output.final.at[metadata.offsets + last].get(mode="clip")
        at_the_end = AttentionMetadata.ragged(batch.length - 1, is_complete, 1, rows)
        token, logprobs = _zeros_unless(
            is_complete.any(),
            lambda: self._sample(
                weights, final, batch, lambda: batch.tokens, at_the_end, processors
            ),
        )
        token = jnp.where(is_complete, token, 0)
        following = jnp.take_along_axis(batch.tokens, metadata.index + 1, 1, mode="clip")
        is_new = metadata.index + 1 == batch.length[:, None]
        following = metadata.to_flat(jnp.where(is_new, token[:, None], following))
        # At every position, since other sequences may come to share these pages.
        is_damaged = metadata.is_token & metadata.to_rows(~jnp.isfinite(output.final).all(axis=-1))
        result = PrefillOutput(jnp.where(is_damaged.any(axis=1), NOT_FINITE, token), logprobs)
        if processors is not None:
            logits = partial(self.model.logits, weights.model, output.final, metadata.used)
            is_wanted = processors.scores_prompt.any()
            scores = _zeros_unless(is_wanted, lambda: logprobs_of(following, logits()))
            result = result._replace(prompt_logprobs=jax.tree.map(metadata.to_rows, scores))
        seen = Observation(output.hidden_states, tokens, following, metadata, last, is_prefill=True)
        return cache.merge(self._observe(weights, view, output, seen, count), batch.blocks), result

    def new_cache(self, shape: CacheShape) -> CacheState:
        def lay_out() -> CacheState:
            state = self.drafter.new_state(shape.slots, shape.pages) if self.drafter else ()
            return CacheState(self.model.new_pool(shape, is_scheduled=True), state)

        zeros = self.model.compute.backend.zeros
        return jax.tree.map(lambda x: zeros(x.shape, x.dtype), jax.eval_shape(lay_out))

    def _propose(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        budget: DraftBudget,
        shape: StepShape,
        forced: Int[Array, "rows k"] | None = None,
    ) -> tuple[CacheState, Proposal]:
        owner = "target" if self.drafter and self.drafter.shares_cache else "drafter"
        chains, state = Chains.empty(shape.rows, 0), getattr(cache, owner)
        if self.drafter is not None and shape.k:
            limits = None if shape.drafts is None else budget
            if self.drafter.reads_cache:
                lent = {"target": {"caches": cache.target}}
                weights = weights._replace(drafter=weights.drafter | lent)
            chains, state = Drafting(
                self.drafter, weights.drafter, weights.memory, batch, shape.k, limits, forced
            ).propose(state)
        if shape.drafts is None:
            verified = batch.live * shape.k
        else:
            verified = batch.live * budget.share(chains.cumulative_acceptance, batch.live.sum())
        proposal = Proposal(verified, chains.drafts, chains.confidence)
        return cache._replace(**{owner: state}), proposal

    def _verify(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        proposal: Proposal,
        metadata: AttentionMetadata,
        processors: LogitsProcessors | None = None,
    ) -> tuple[BatchState, CacheState, StepOutput, Logprobs | None]:
        drafts = proposal.drafts.clip(min=0)
        tokens = metadata.to_flat(jnp.hstack([batch.text.tail(1), drafts]))
        output = self._forward(weights, cache, tokens, metadata)
        text = partial(batch.followed_by, drafts)
        sampled, logprobs = self._sample(weights, output.final, batch, text, metadata, processors)

        picked = metadata.to_rows(sampled)
        ends = self.model.config.is_end(picked) | (metadata.index + 2 >= batch.limit[:, None])
        ends |= picked == NOT_FINITE
        kept = verify(drafts, proposal.verified, picked, ends) & batch.live[:, None]
        count = kept.sum(axis=1, dtype=jnp.int32)

        last = jnp.maximum(count - 1, 0)
        seen = Observation(output.hidden_states, tokens, sampled, metadata, last, is_prefill=False)
        batch = batch._replace(
            tokens=batch.followed_by(picked),
            length=batch.length + count,
            live=batch.live & ~(kept & ends).any(axis=1),
        )
        result = StepOutput(jnp.where(kept, picked, NO_TOKEN), *proposal)
        return batch, self._observe(weights, cache, output, seen, count), result, logprobs

    def _lay_out(
        self, batch: BatchState, verified: Int[Array, " rows"], shape: StepShape
    ) -> AttentionMetadata:
        """Each row's last token and its drafts. Packing them is worth it only if it saves work."""
        start, time = batch.length - 1, shape.k + 1
        padding_is_spared = (
            self.model.compute.backend.skips_padding or self.model.config.has_experts
        )
        if shape.tokens == shape.rows * time and not padding_is_spared:
            return AttentionMetadata.causal(start, time)
        return AttentionMetadata.ragged(start, batch.live + verified, time, shape.tokens)

    def _forward(
        self,
        weights: Weights,
        cache: CacheState,
        tokens: Int[Array, " tokens"],
        metadata: AttentionMetadata,
    ) -> ModelOutput:
        aux_layers = self.drafter.aux_layers if self.drafter else ()
        return self.model(weights.model, tokens, cache.target, metadata, aux_layers)

    def _sample(
        self,
        weights: Weights,
        final: Float[Array, "tokens width"],
        batch: BatchState,
        text: Text,
        metadata: AttentionMetadata,
        processors: LogitsProcessors | None,
    ) -> tuple[Int[Array, " tokens"], Logprobs | None]:
        logits = raw = self.model.logits(weights.model, final, metadata.used)
        if processors is not None:
            logits = add_bias(logits, processors, metadata)
        logits = penalise(logits, batch.sampling.repetition_penalty, text, metadata)
        if processors is not None:
            logits = apply_masks(
                penalise_answer(logits, processors, text, metadata), processors.masks
            )
        sampling = jax.tree.map(metadata.for_each_token, batch.sampling)
        position = metadata.to_flat(metadata.index + 1)
        token = sample(logits, sampling, position, self.model.compute.backend, metadata.used)
        if processors is None:
            return token, None
        return token, _zeros_unless(processors.scores_answer.any(), lambda: logprobs_of(token, raw))

    @jax.named_scope("observe")
    def _observe(
        self,
        weights: Weights,
        cache: CacheState,
        output: ModelOutput,
        seen: Observation,
        kept: Int[Array, " rows"],
    ) -> CacheState:
        if self.drafter is None:
            return CacheState(output.caches(kept), ())
        state = self.drafter.bind(weights.drafter).observe(cache.drafter, seen)
        return CacheState(output.caches(kept), state)


def _zeros_unless(is_needed: Bool[Array, ""], compute: Callable[[], PyTree]) -> PyTree:
    # JAX keeps the trace of a function that it has seen, so this traces `compute` once.
    shapes = jax.eval_shape(compute)
    return lax.cond(is_needed, compute, lambda: jax.tree.map(jnp.zeros_like, shapes))
