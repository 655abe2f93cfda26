"""The decode step and the prefill pass: two ways to fill one flat batch.

These are pure functions of one device's share. Each takes the weights, a view of the cache and the
batch, and gives the batch, the view and its result.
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
    Chunk,
    PrefillOutput,
    Proposal,
    StepOutput,
    Weights,
)
from specformer_jax.models.layers.delta_net import PendingState
from specformer_jax.models.mesh import DATA
from specformer_jax.models.transformer import ModelOutput, Transformer
from specformer_jax.ops import AttentionMetadata
from specformer_jax.ops.cache import CacheShape
from specformer_jax.sampling.logprobs import Logprobs, logprobs_of
from specformer_jax.sampling.penalties import DraftedText
from specformer_jax.sampling.processors import BatchSampler, Masks
from specformer_jax.sampling.sampler import NOT_FINITE

# Of one call.
MAX_STEPS = 32
# Prompt tokens whose logits are held at once. A whole chunk's may take gigabytes.
SCORED_AT_ONCE = 256

_Loop = tuple[Int[Array, ""], BatchState, CacheState, StepOutput]


@dataclass(frozen=True)
class StepFunctions:
    model: Transformer
    drafter: Drafter | None

    @property
    def is_recurrent(self) -> bool:
        return self.model.config.is_recurrent or bool(self.drafter and self.drafter.is_recurrent)

    @property
    def spares_padding(self) -> bool:
        """Whether a pass costs less for the places of its flat batch that hold no token."""
        return self.model.compute.backend.skips_padding or self.model.config.has_experts

    def multi_step(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        budget: DraftBudget,
        steps: Int[Array, " 2"],
        shape: StepShape,
    ) -> tuple[BatchState, CacheState, StepOutput]:
        """Steps without the host. Each drafts, verifies and accepts.

        `steps` holds the fewest and the most. Between them, it returns as soon as any row has
        stopped, to be refilled.
        """
        fewest, most = steps

        def goes_on(loop: _Loop) -> Bool[Array, ""]:
            done, now, _, _ = loop
            counts = jnp.stack([now.live.sum(), (now.limit > 0).sum()])
            live, scheduled = lax.psum(counts, DATA)
            return (done < most) & (live > 0) & ((live == scheduled) | (done < fewest))

        def advance(loop: _Loop) -> _Loop:
            done, now, view, outputs = loop
            _, view, proposal = self.propose(weights, view, now, budget, None, shape)
            metadata = self._lay_out(now, proposal, shape, is_ragged=self.spares_padding)
            read = self._read(weights, view, now, proposal, metadata)
            now, view, output = self._accept(weights, view, now, proposal, metadata, read)
            outputs = jax.tree.map(lambda whole, new: whole.at[done].set(new), outputs, output)
            return done + 1, now, view, outputs

        blank = StepOutput.blank(shape.rows, shape.k, shape.tokens)
        outputs = jax.tree.map(lambda x: jnp.broadcast_to(x, (MAX_STEPS, *x.shape)), blank)
        return lax.while_loop(goes_on, advance, (jnp.int32(0), batch, cache, outputs))[1:]

    # With masks, a step is these three calls, and the host works between them.

    def propose(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        budget: DraftBudget,
        forced: Int[Array, "rows k"] | None,
        shape: StepShape,
    ) -> tuple[BatchState, CacheState, Proposal]:
        chains, turns = Chains.empty(shape.rows, 0), jnp.int32(0)
        if self.drafter is not None and shape.k:
            limits = None if shape.drafts is None else budget
            drafting = Drafting(
                self.drafter, weights.drafter, weights.memory, batch, shape.k, limits, forced
            )
            target, own = cache.target, cache.drafter
            if self.drafter.uses_target_caches:
                chains, turns, (target, own) = drafting.propose((target, own))
            else:
                chains, turns, own = drafting.propose(own)
            cache = cache._replace(target=target, drafter=own)
        if shape.drafts is None:
            verified = batch.live * shape.k
        else:
            shares = budget.share(chains.cumulative_acceptance, batch.live.sum(), batch.steps.max())
            verified = batch.live * shares
        proposal = Proposal(verified, chains.drafts, chains.confidence, batch.live * turns)
        return batch, cache, proposal

    def read(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        proposal: Proposal,
        shape: StepShape,
    ) -> tuple[BatchState, CacheState, ModelOutput]:
        """The target's pass. Pages go back to the cache, and recurrent updates are held back."""
        metadata = self._lay_out(batch, proposal, shape, is_ragged=True)
        read = self._read(weights, cache, batch, proposal, metadata)
        updates = tuple(x if isinstance(x, PendingState) else () for x in read.written)
        layers = zip(cache.target, read.written, strict=True)
        target = tuple(old if isinstance(new, PendingState) else new for old, new in layers)
        return batch, cache._replace(target=target), read._replace(written=updates)

    def accept(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        proposal: Proposal,
        read: ModelOutput,
        masks: Masks,
        allowed: Int[Array, " rows"],
        shape: StepShape,
    ) -> tuple[BatchState, CacheState, StepOutput]:
        """Of each row's drafts, only the first `allowed` have masks, and so can be accepted."""
        metadata = self._lay_out(batch, proposal, shape, is_ragged=True)
        layers = zip(read.written, cache.target, strict=True)
        read = read._replace(written=tuple(update or pages for update, pages in layers))
        proposal = proposal._replace(verified=allowed)
        batch, cache, output = self._accept(weights, cache, batch, proposal, metadata, read, masks)
        return batch, cache, jax.tree.map(lambda x: x[None], output)

    def prefill(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        chunk: Chunk,
        size: int,
    ) -> tuple[BatchState, CacheState, PrefillOutput]:
        """Computes some more tokens of each row. The rows that this completes get a token."""
        start, count = jnp.minimum(chunk.starts, batch.length - 1), batch.live * chunk.counts
        metadata = AttentionMetadata.ragged(start, count, size, size)
        tokens = metadata.to_flat(jnp.take_along_axis(batch.tokens, metadata.index, 1, mode="clip"))
        output = self._forward(weights, cache, tokens, metadata)

        last, is_complete = jnp.maximum(count - 1, 0), batch.live & (start + count == batch.length)
        final = output.final.at[metadata.offsets + last].get(mode="clip")
        token, logprobs = _zeros_unless(
            is_complete.any(),
            lambda: self._sample_next(weights, final, batch, is_complete, chunk.masks),
        )
        token = jnp.where(is_complete, token, NO_TOKEN)
        following = jnp.take_along_axis(batch.tokens, metadata.index + 1, 1, mode="clip")
        is_new = metadata.index + 1 == batch.length[:, None]
        following = metadata.to_flat(jnp.where(is_new, token.clip(min=0)[:, None], following))
        # At every position, since other sequences may come to share these pages.
        is_damaged = metadata.is_token & metadata.to_rows(~jnp.isfinite(output.final).all(axis=-1))
        result = PrefillOutput(
            jnp.where(is_damaged.any(axis=1), NOT_FINITE, token), count, logprobs
        )
        if chunk.scores_prompt is not None:
            score = partial(self._score, weights, output.final, following, count.sum())
            scores = _zeros_unless(chunk.scores_prompt.any(), score)
            result = result._replace(prompt_logprobs=jax.tree.map(metadata.to_rows, scores))
        seen = Observation(output.hidden_states, tokens, following, metadata, last, is_prefill=True)
        batch = batch._replace(
            tokens=batch.followed_by((token * is_complete)[:, None]),
            length=batch.length + is_complete,
        )
        return batch, self._observe(weights, cache, output, seen, count), result

    def new_cache(self, shape: CacheShape) -> CacheState:
        def lay_out() -> CacheState:
            state = self.drafter.new_state(shape.slots, shape.pages) if self.drafter else ()
            return CacheState(self.model.new_pool(shape, is_scheduled=True), state)

        zeros = self.model.compute.backend.zeros
        return jax.tree.map(lambda x: zeros(x.shape, x.dtype), jax.eval_shape(lay_out))

    def _lay_out(
        self, batch: BatchState, proposal: Proposal, shape: StepShape, is_ragged: bool
    ) -> AttentionMetadata:
        """Each row's last token and its drafts. Unless it must, it does not pack them."""
        start, time = batch.length - 1, shape.k + 1
        if shape.tokens == shape.rows * time and not is_ragged:
            return AttentionMetadata.causal(start, time)
        return AttentionMetadata.ragged(start, batch.live + proposal.verified, time, shape.tokens)

    def _read(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        proposal: Proposal,
        metadata: AttentionMetadata,
    ) -> ModelOutput:
        return self._forward(weights, cache, _flat_tokens(batch, proposal, metadata), metadata)

    def _accept(
        self,
        weights: Weights,
        cache: CacheState,
        batch: BatchState,
        proposal: Proposal,
        metadata: AttentionMetadata,
        read: ModelOutput,
        masks: Masks | None = None,
    ) -> tuple[BatchState, CacheState, StepOutput]:
        drafts = proposal.drafts.clip(min=0)
        sampled, logprobs = self._sample(weights, read.final, batch, drafts, metadata, masks)
        picked = metadata.to_rows(sampled)
        ends = self.model.config.is_end(picked) & ~batch.ignores_end[:, None]
        ends |= (metadata.index + 2 >= batch.limit[:, None]) | (picked == NOT_FINITE)
        kept = verify(drafts, proposal.verified, picked, ends) & batch.live[:, None]
        count = kept.sum(axis=1, dtype=jnp.int32)

        tokens, last = _flat_tokens(batch, proposal, metadata), jnp.maximum(count - 1, 0)
        seen = Observation(read.hidden_states, tokens, sampled, metadata, last, is_prefill=False)
        batch = batch._replace(
            tokens=batch.followed_by(picked),
            length=batch.length + count,
            live=batch.live & ~(kept & ends).any(axis=1),
            steps=batch.steps + batch.live,
        )
        result = StepOutput(jnp.where(kept, picked, NO_TOKEN), proposal, metadata.offsets, logprobs)
        return batch, self._observe(weights, cache, read, seen, count), result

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
        drafts: Int[Array, "rows k"],
        metadata: AttentionMetadata,
        masks: Masks | None,
    ) -> tuple[Int[Array, " tokens"], Logprobs]:
        text, model = DraftedText(batch.tokens, batch.length, drafts), self.model
        sampler = BatchSampler(
            batch.sampling,
            batch.processors,
            text,
            masks,
            model.config.is_end,
            model.compute.backend,
        )
        logits = model.logits(weights.model, final, metadata.used, sampler.needs_only_argmax)
        return sampler(logits, metadata)

    def _score(
        self,
        weights: Weights,
        final: Float[Array, "tokens width"],
        following: Int[Array, " tokens"],
        used: Int[Array, ""],
    ) -> Logprobs:
        size = len(following)
        offsets = jnp.arange(min(size, SCORED_AT_ONCE))

        def score_from(start: Int[Array, ""]) -> Logprobs:
            own = (start + offsets).clip(max=size - 1)
            logits = self.model.logits(weights.model, final[own], (used - start).clip(0, len(own)))
            return logprobs_of(following[own], logits)

        parts = lax.map(score_from, jnp.arange(0, size, len(offsets)))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:size], parts)

    def _sample_next(
        self,
        weights: Weights,
        final: Float[Array, "rows width"],
        batch: BatchState,
        is_due: Bool[Array, " rows"],
        masks: Masks | None,
    ) -> tuple[Int[Array, " rows"], Logprobs]:
        """One token for some rows. They are packed, so that the LM head can leave out the rest."""
        metadata = AttentionMetadata.ragged(batch.length - 1, is_due, 1, len(is_due))
        final, masks = jax.tree.map(lambda x: metadata.to_flat(x[:, None]), (final, masks))
        sampled = self._sample(weights, final, batch, batch.tokens[:, :0], metadata, masks)
        return jax.tree.map(lambda x: metadata.to_rows(x)[:, 0], sampled)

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


def _flat_tokens(
    batch: BatchState, proposal: Proposal, metadata: AttentionMetadata
) -> Int[Array, " tokens"]:
    return metadata.to_flat(jnp.hstack([batch.text.tail(1), proposal.drafts.clip(min=0)]))


def _zeros_unless(is_needed: Bool[Array, ""], compute: Callable[[], PyTree]) -> PyTree:
    # JAX keeps the trace of a function that it has seen, so this traces `compute` once.
    shapes = jax.eval_shape(compute)
    return lax.cond(is_needed, compute, lambda: jax.tree.map(jnp.zeros_like, shapes))
