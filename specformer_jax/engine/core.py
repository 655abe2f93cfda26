"""The one way into the engine: `add_request`, `step` and `abort`."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import PyTree

from specformer_jax.engine.cache_manager import CacheManager
from specformer_jax.engine.cache_size import PREFILL_ROWS, CacheSize, CacheSizer
from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.guided import guided_step, prefill_guidance
from specformer_jax.engine.model_runner import ModelRunner
from specformer_jax.engine.programs import Programs
from specformer_jax.engine.scheduler import Scheduler
from specformer_jax.engine.sequence import Sequence, SequenceError, TokenLogprob
from specformer_jax.engine.speculation.auto_policy import AutoPolicy
from specformer_jax.engine.speculation.policy import FixedPolicy, Policy
from specformer_jax.engine.state import NO_TOKEN, Weights
from specformer_jax.engine.stats import Stats
from specformer_jax.engine.step import MOST_STEPS, Decoder
from specformer_jax.errors import SpecformerError
from specformer_jax.models.loader import TargetModel
from specformer_jax.platform.machine import machine_key, remember_compilations, thread_count
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.grammar import GrammarCompiler
from specformer_jax.sampling.logprobs import Logprobs
from specformer_jax.sampling.sampler import NOT_FINITE
from specformer_jax.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# How long the device decodes before the host streams text and looks for new requests.
MULTI_STEP_SECONDS = 0.08
# So many times longer while no row is streamed or has a stop string. A call takes milliseconds.
UNWATCHED = 8
# A cache so many times longer than its rows is made anew, shorter and as a rule with more slots.
OVERSIZED = 4


class EngineCore:
    """Not thread-safe: one thread adds, aborts and steps."""

    config: EngineConfig
    _sizer: CacheSizer

    def __init__(self, model: TargetModel, tokenizer: Tokenizer, config: EngineConfig) -> None:
        config.check_length(model.config.context)
        remember_compilations()
        # Many fine-tunes end a turn with a token that their configs do not name.
        self.model = model.ending_at((*model.config.end_tokens, *tokenizer.end_tokens))
        self.tokenizer, self.stats = tokenizer, Stats()
        self._failed: list[Sequence] = []
        self.latest_k = 0  # The most drafts that a row verified in the latest step.
        self._scheduler = Scheduler(model.compute.backend.prefill_chunk)
        self._rows_asked, self._step_seconds = 0, MULTI_STEP_SECONDS
        self._is_prepared = False  # Whether the policy and its programs are ready for this cache.
        self._configure(config)

    def add_request(self, request: Request, is_streamed: bool = False) -> Sequence:
        ends = self.model.config.end_tokens
        sequence = Sequence(request, self.tokenizer, ends, is_streamed)
        self._scheduler.waiting.append(sequence)
        return sequence

    def step(self) -> list[Sequence]:
        """Prefills a chunk, or decodes briefly. Returns the sequences that gained tokens.

        A sequence that failed is raised by the next call, so that the others lose nothing.
        """
        if self._failed:
            raise SequenceError(self._failed.pop())
        can_admit = self._fit_cache()
        began = self._seconds_at_work()
        try:
            if can_admit:
                self._admit()
            if chunk := self._scheduler.next_chunk():
                gained = self._prefill(chunk)
                self.stats.prompt_seconds += self._seconds_at_work() - began
            else:
                gained = self._decode()
                self.stats.decode_seconds += self._seconds_at_work() - began
        except BaseException:
            self.release()  # An interrupted call may have consumed the donated cache.
            raise
        gained = [sequence for sequence in gained if sequence not in self._failed]
        for sequence in gained:
            if sequence.finish_reason:
                self._scheduler.remove(sequence)
                self.stats.rows += 1
        return gained

    def abort(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        if sequence in self._failed:
            self._failed.remove(sequence)

    def abort_all(self) -> None:
        for sequence in [*self._scheduler.waiting, *self._cache.running.values(), *self._failed]:
            self.abort(sequence)

    @property
    def waiting(self) -> int:
        return len(self._scheduler.waiting)

    @property
    def running(self) -> int:
        return len(self._cache.running)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running or self._failed)

    @property
    def most_rows(self) -> int:
        return self._sizer.most_rows

    @property
    def longest(self) -> int:
        """The most tokens of a prompt and its answer."""
        return self._sizer.longest

    @cached_property
    def grammars(self) -> GrammarCompiler:
        """Any thread may use it."""
        config = self.model.config
        return GrammarCompiler(self.tokenizer, config.vocab_size, config.end_tokens)

    def reserve(self, rows: int, length: int, lazily: bool = False) -> None:
        """Allocates and compiles for this much, unless that is there. No row may be running.

        `lazily`: for a few rows, `step` compiles each program once it is needed. The first tokens
        then wait for the prefill program alone.
        """
        if length > self._cache.size.length or min(rows, self.most_rows) > self._rows_asked:
            self._allocate(rows, max(length, self._cache.size.length))
        if not lazily:
            with self._compiling():
                self._runner.compile_prefill()
                self._prepare_decode(self._runner)

    def reserve_for_serving(self) -> None:
        """Settles on one size for good, so that nothing is compiled later."""
        rows, length = self._sizer.serving_limits()
        self.config = replace(self.config, batch_size=rows, max_length=length)
        self._sizer = replace(self._sizer, batch_size=rows, max_length=length)
        self.reserve(rows, length)
        with self._compiling():
            self._runner.compile_prefill(is_guided=True)
            self._runner.compile_guided_decode()

    def check_fits(self, rows: int, length: int) -> None:
        self._sizer.size_for(rows, length)

    def release(self) -> None:
        """Drops the running rows and the cache. The programs stay."""
        for runner in self._runners.values():
            runner.release()
        self._scheduler.cache, self._rows_asked = CacheManager(CacheSize()), 0

    def reset_prefix_cache(self) -> None:
        """Makes what follows independent of what went before. No row may be running."""
        self._cache.prefixes.reset()
        self._policy.restart()

    def drafter_state(self, tokens: list[int]) -> PyTree[np.ndarray]:
        """Of the slot that has read these tokens. An ended row's lasts until the next step."""
        return self._runner.drafter_state(self._cache.prefixes.slot_of(tokens))

    def reset_stats(self) -> None:
        self.stats = Stats()

    @property
    def _cache(self) -> CacheManager:
        return self._scheduler.cache

    @property
    def _runner(self) -> ModelRunner:
        return self._runners[self._cache.size]

    def _configure(self, config: EngineConfig) -> None:
        model = self.model
        source = config.drafter if config.longest_chain or config.always_observes else None
        drafter, variables = source.bind(model) if source else (None, {})
        decoder = Decoder(model.module, drafter)
        self.config, self._policy = config, _make_policy(model, config)
        self._programs = Programs(decoder, model.mesh)
        self._weights = Weights(model.params, variables)
        self._sizer = CacheSizer(model, decoder, config.batch_size, config.max_length)
        self._runners: dict[CacheSize, ModelRunner] = {}  # Only the present size's has a cache.

    def _size_for(self, rows: int, length: int) -> CacheSize:
        try:
            return self._sizer.size_for(rows, length)
        except SpecformerError:
            fallback, k = self.config.fallback, self.config.k
            if fallback is None or fallback is self.config.drafter:
                raise
            if k != "auto" and k > fallback.settings.longest_chain:
                raise
        log.info("The default drafter's cache does not fit, so lookup drafts in its place.")
        self._configure(replace(self.config, drafter=fallback))
        return self._sizer.size_for(rows, length)

    def _fit_cache(self) -> bool:
        """Sizes the cache for the rows to come. False while the running ones must end first."""
        size, waiting = self._cache.size, self._scheduler.waiting
        if not waiting:
            return True
        upcoming = [*self._cache.running.values(), *itertools.islice(waiting, self.most_rows)]
        length = max(sequence.request.limit for sequence in upcoming)
        shrinks = (
            len(waiting) >= size.rows and OVERSIZED * self._sizer.length_for(length) <= size.length
        )
        if self.running:
            return not shrinks
        if shrinks:
            self._allocate(len(waiting), length)
        else:
            self.reserve(len(waiting), length, lazily=True)
        return True

    def _allocate(self, rows: int, length: int) -> None:
        rows = min(rows, self.most_rows)
        if length <= self._cache.size.length:  # An earlier call's rows may not fit a longer cache.
            rows = max(rows, self._rows_asked)
        self.release()  # The old cache must go before the new is measured and made.
        with self._compiling():
            size = self._size_for(rows, length)
            if size not in self._runners:
                shapes = self._policy.shapes(size)
                self._runners[size] = ModelRunner(self._programs, self._weights, size, shapes)
            runner, self._is_prepared = self._runners[size], False
            # Later, the policy's trials would need a second cache.
            if size.rows > PREFILL_ROWS or not self._sizer.fits_twice(size):
                self._prepare_decode(runner)
            runner.allocate()
        self._scheduler.cache = CacheManager(size, self.model.config.is_recurrent)
        self._rows_asked = max(rows, size.rows)

    def _prepare_decode(self, runner: ModelRunner) -> None:
        if not self._is_prepared:
            runner.compile_decode()
            with runner.cache_set_aside():  # A NaN from the trials would not be merely stale.
                self._policy.prepare(runner)
            self._is_prepared = True

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.stats.compile_seconds += time.perf_counter() - began

    def _seconds_at_work(self) -> float:
        """A clock that stands still while programs are compiled."""
        return time.perf_counter() - self.stats.compile_seconds

    def _admit(self) -> None:
        for admission in self._scheduler.admit():
            if admission.donor != admission.slot:
                self._runner.copy_slot(admission.donor, admission.slot)
            self.stats.prompt_tokens += admission.prompt_tokens
            self.stats.reused_prompt_tokens += admission.reused_tokens

    def _prefill(self, chunk: dict[int, int]) -> list[Sequence]:
        cache, prefixes, started = self._cache, self._cache.prefixes, []
        slots = cache.pad(chunk, cache.size.prefill_rows)
        rows = cache.rows(slots, chunk)
        is_guided = any(sequence and sequence.is_guided for sequence in rows)
        with self._compiling():
            self._runner.compile_prefill(is_guided)
        counts = np.array([chunk.get(slot, 0) for slot in slots], np.int32)
        guidance = prefill_guidance(rows, self.model.config.vocab_size) if is_guided else None
        batch = cache.batch(slots, chunk)
        output = self._runner.prefill(batch, prefixes.cached[slots], counts, guidance)
        prefixes.cached[slots] += counts
        for row, (slot, sequence) in enumerate(zip(slots, rows, strict=True)):
            if sequence is None:
                continue
            if (token := int(output.first_token[row])) == NOT_FINITE or sequence.failure:
                self._fail(slot)
                continue
            if sequence.request.scores_prompt:
                # The last position's are those of the answer's first token.
                read = np.s_[row, : counts[row] - (not cache.unread(slot))]
                sequence.prompt_logprobs += self._spell(sequence, output.prompt_logprobs, read)
            if not cache.unread(slot):
                prefixes.tokens[slot, prefixes.cached[slot]] = token
                logprobs = self._spell(sequence, output.first_logprobs, np.s_[row : row + 1])
                sequence.take([token], logprobs=logprobs)
                started.append(sequence)
        return started

    def _decode(self) -> list[Sequence]:
        cache, logprobs = self._cache, None
        by_shard = [cache.decoding(shard) for shard in cache.shards]
        if not (live := set(itertools.chain(*by_shard))):
            return []
        runner, running = self._runner, max(map(len, by_shard))
        is_guided = any(cache.running[slot].is_guided for slot in live)
        with self._compiling():
            self._prepare_decode(runner)
            if is_guided:
                runner.compile_guided_decode()
        plan = self._policy.plan(running)
        shape = runner.guided_shape(running) if is_guided and not plan.shape.k else plan.shape
        slots = cache.pad(live, shape.rows)
        batch, rows = cache.batch(slots, live), cache.rows(slots, live)
        if is_guided:
            output, logprobs, self._step_seconds = guided_step(runner, plan, shape, batch, rows)
        else:
            is_watched = any(row.is_streamed or row.request.sampling.stop for row in rows if row)
            seconds = MULTI_STEP_SECONDS * (1 if is_watched else UNWATCHED)
            steps = int(np.clip(seconds / self._step_seconds, 1, MOST_STEPS))
            if plan.single_step or len(live) < self.running:  # A prompt waits for its next chunk.
                steps = 1
            output, self._step_seconds = runner.decode(shape, batch, plan.budget, steps)
        context = float(batch.length[batch.live].mean())
        self._policy.learn(plan, running, context, output, self._step_seconds)
        self.latest_k = int(output.verified[-1].max())
        for row, (slot, sequence) in enumerate(zip(slots, rows, strict=True)):
            if sequence:
                blocks, verified = output.tokens[:, row].tolist(), output.verified[:, row].tolist()
                kept = np.s_[row, : sum(token >= 0 for token in blocks[0])]
                self._absorb(slot, blocks, verified, self._spell(sequence, logprobs, kept))
        return [sequence for sequence in rows if sequence]

    def _absorb(
        self, slot: int, blocks: list[list[int]], verified: list[int], logprobs: list[TokenLogprob]
    ) -> None:
        sequence = self._cache.running[slot]
        if sequence.failure:
            self._fail(slot)
            return
        for block, drafts in zip(blocks, verified, strict=True):
            tokens = [token for token in block if token != NO_TOKEN]
            self._cache.prefixes.append(slot, tokens)
            if (sound := [t for t in tokens if t != NOT_FINITE]) and not sequence.finish_reason:
                self.stats.count_step(drafts, sequence.take(sound, drafts, logprobs) - 1)
            if NOT_FINITE in tokens:
                self._fail(slot)

    def _spell(
        self, sequence: Sequence, logprobs: Logprobs | None, positions: Any
    ) -> list[TokenLogprob]:
        if logprobs is None or (top := sequence.request.sampling.logprobs) is None:
            return []
        tokens, values = (x[positions][:, : 1 + top].tolist() for x in logprobs)
        spell = self.grammars.token_text
        return [TokenLogprob.of(*position, spell) for position in zip(tokens, values, strict=True)]

    def _fail(self, slot: int) -> None:
        """A NaN is never merely stale: it would spoil the slot's next row too."""
        if not (sequence := self._cache.running[slot]).failure:
            self._runner.clear_slot(slot)
        self._cache.prefixes.forget(slot)
        if not sequence.finish_reason:  # A stop string may have come first.
            self._failed.append(self._cache.running.pop(slot))


def _make_policy(model: TargetModel, config: EngineConfig) -> Policy:
    k = config.longest_chain
    if config.drafter is None or not k or config.k != "auto" or config.draft_budget is not None:
        return FixedPolicy(k, config.draft_budget)
    machine = machine_key(), thread_count(), model.describe_devices()
    return AutoPolicy(
        k, model.compute.backend, repr((machine, model.config, config.drafter.settings))
    )
