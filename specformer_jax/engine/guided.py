"""Passes that the host guides: for grammars, biases, penalties and log probabilities.

A guided step is two calls. Between them the host walks each row's drafts through its grammar, so
that one pass verifies every position under its own mask.
"""

import time
from collections import abc

import numpy as np
from jaxtyping import UInt32

from specformer_jax.engine.model_runner import ModelRunner, no_proposal
from specformer_jax.engine.sequence import Sequence
from specformer_jax.engine.speculation.budget import StepShape
from specformer_jax.engine.speculation.policy import Plan
from specformer_jax.engine.state import BatchState, Proposal, StepOutput
from specformer_jax.sampling.grammar import GrammarError
from specformer_jax.sampling.guidance import MASK_BITS, Guidance
from specformer_jax.sampling.logprobs import Logprobs

# The sequence in each row of a batch. None where it is idle.
Rows = abc.Sequence[Sequence | None]


def prefill_guidance(rows: Rows, vocab_size: int) -> Guidance:
    guidance = _settings(rows, len(rows), vocab_size)
    for row, sequence in enumerate(rows):
        if sequence:
            fill_masks(sequence, [], np.asarray(guidance.masks[row : row + 1]))
    return guidance


def guided_step(
    runner: ModelRunner, plan: Plan, shape: StepShape, batch: BatchState, rows: Rows
) -> tuple[StepOutput, Logprobs, float]:
    """As `ModelRunner.decode` with one step, and the log probabilities [rows, k + 1]."""
    began, proposal = time.perf_counter(), no_proposal(len(rows), shape.k)
    if plan.shape.k:
        forced = np.array(proposal.drafts)
        for row, sequence in enumerate(rows):
            tokens = sequence.matcher.forced_tokens() if sequence and sequence.matcher else []
            forced[row, : len(tokens)] = tokens[: shape.k]
        proposal = runner.propose(shape, batch, plan.budget, forced)

    guidance = _settings(rows, runner.size.shards * shape.tokens, runner.vocab_size)
    verified, drafts = np.array(proposal.verified), np.array(proposal.drafts)
    for shard in range(runner.size.shards):  # Each has a flat batch and a budget of its own.
        own = range(shard * shape.rows, (shard + 1) * shape.rows)
        live = {row: sequence for row in own if (sequence := rows[row])}
        room = min(shape.tokens - len(live), int(plan.budget.per_row * len(live)))
        spare, place = max(room - verified[own].sum(), 0), shard * shape.tokens
        for row, sequence in live.items():
            chain, most = drafts[row, : verified[row]].tolist(), verified[row] + spare
            if sequence.matcher and plan.shape.k:
                chain = sequence.matcher.fit_drafts(chain)[: min(most, shape.k)]
                drafts[row, : len(chain)] = chain
            verified[row] = fill_masks(sequence, chain, np.asarray(guidance.masks[place:]))
            spare, place = most - verified[row], place + 1 + verified[row]
    proposal = Proposal._make([verified, drafts, proposal.confidence])
    output, logprobs = runner.verify(shape, batch, proposal, guidance)
    return StepOutput._make(x[None] for x in output), logprobs, time.perf_counter() - began


def fill_masks(
    sequence: Sequence, drafts: list[int], masks: UInt32[np.ndarray, "positions words"]
) -> int:
    """For the next token, and after each draft that is worth verifying. Returns their count."""
    count = len(drafts)
    if sequence.matcher:
        try:
            count = sequence.matcher.fill_masks(drafts, masks)
        except GrammarError as error:
            sequence.failure, count = str(error), 0
    too_early = max(sequence.request.min_tokens - len(sequence.tokens), 0)
    for mask in masks[: min(too_early, count + 1)]:
        going_on = mask.copy()
        for word, bit in (divmod(token, MASK_BITS) for token in sequence.end_tokens):
            going_on[word : word + 1] &= ~np.uint32(1 << bit)
        if going_on.any():  # Else the grammar is complete.
            mask[:] = going_on
    return count


def _settings(rows: Rows, tokens: int, vocab_size: int) -> Guidance:
    guidance = Guidance.none(len(rows), tokens, vocab_size)
    for row, request in ((i, sequence.request) for i, sequence in enumerate(rows) if sequence):
        guidance.answer_start[row] = len(request.prompt)
        guidance.frequency_penalty[row] = request.sampling.frequency_penalty
        guidance.presence_penalty[row] = request.sampling.presence_penalty
        guidance.biased_tokens[row, : len(request.logit_bias)] = list(request.logit_bias)
        guidance.bias[row, : len(request.logit_bias)] = list(request.logit_bias.values())
        guidance.scores_answer[row] = request.sampling.logprobs is not None
        guidance.scores_prompt[row] = request.scores_prompt
    return guidance
