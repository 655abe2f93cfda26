"""The one way into the engine: `add_request`, `step` and `abort`."""

import itertools
import logging
import time
from dataclasses import replace

import numpy as np

from specformer_jax.data.tokenizer import Tokenizer
from specformer_jax.engine.cache_manager import CacheManager
from specformer_jax.engine.cache_size import CacheSize, CacheSizer
from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.model_runner import ModelRunner
from specformer_jax.engine.programs import Programs
from specformer_jax.engine.scheduler import Scheduler
from specformer_jax.engine.sequence import NotFiniteError, Request, Sequence
from specformer_jax.engine.speculation.auto_policy import AutoPolicy
from specformer_jax.engine.speculation.policy import FixedPolicy, Policy
from specformer_jax.engine.state import NO_TOKEN, Weights
from specformer_jax.engine.stats import Stats
from specformer_jax.engine.step import MOST_STEPS, Decoder
from specformer_jax.errors import SpecformerError
from specformer_jax.models.loader import TargetModel
from specformer_jax.ops.machine import machine_key, remember_compilations, thread_count
from specformer_jax.sampling.sampler import NOT_FINITE

log = logging.getLogger(__name__)

# How long the device decodes before the host streams text and looks for new requests.
MULTI_STEP_SECONDS = 0.08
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
            raise NotFiniteError(self._failed.pop())
        can_admit = self._fit_cache()
        began = time.perf_counter()
        try:
            if can_admit:
                self._admit()
            if chunk := self._scheduler.next_chunk():
                gained = self._prefill(chunk)
                self.stats.prompt_seconds += time.perf_counter() - began
            else:
                gained = self._decode()
                self.stats.decode_seconds += time.perf_counter() - began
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

    def reserve(self, rows: int, length: int) -> None:
        """Allocates and compiles for this much, unless that is there. No row may be running."""
        if length > self._cache.size.length or min(rows, self.most_rows) > self._rows_asked:
            self._allocate(rows, max(length, self._cache.size.length))

    def reserve_for_serving(self) -> None:
        """Settles on one size for good, so that nothing is compiled later."""
        rows, length = self._sizer.serving_limits()
        self.config = replace(self.config, batch_size=rows, max_length=length)
        self._sizer = replace(self._sizer, batch_size=rows, max_length=length)
        self.reserve(rows, length)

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

    def reset_stats(self) -> None:
        self.stats = Stats()

    @property
    def _cache(self) -> CacheManager:
        return self._scheduler.cache

    @property
    def _runner(self) -> ModelRunner:
        return self._runners[self._cache.size]

    def _configure(self, config: EngineConfig) -> None:
        model, source = self.model, config.drafter if config.longest_chain else None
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
            if self.config.fallback is None or self.config.fallback is self.config.drafter:
                raise
        log.info("The default drafter's cache does not fit, so lookup drafts in its place.")
        self._configure(replace(self.config, drafter=self.config.fallback))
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
            self.reserve(len(waiting), length)
        return True

    def _allocate(self, rows: int, length: int) -> None:
        began, rows = time.perf_counter(), min(rows, self.most_rows)
        if length <= self._cache.size.length:  # An earlier call's rows may not fit a longer cache.
            rows = max(rows, self._rows_asked)
        self.release()  # The old cache must go before the new is measured and made.
        size = self._size_for(rows, length)
        if size not in self._runners:
            shapes = self._policy.shapes(size)
            self._runners[size] = ModelRunner(self._programs, self._weights, size, shapes)
        runner = self._runners[size]
        runner.allocate()
        self._policy.prepare(runner)
        runner.release()  # A NaN from the policy's trials would not be merely stale.
        runner.allocate()
        self._scheduler.cache = CacheManager(size, self.model.config.is_recurrent)
        self._rows_asked = max(rows, size.rows)
        self.stats.compile_seconds += time.perf_counter() - began

    def _admit(self) -> None:
        for admission in self._scheduler.admit():
            if admission.donor != admission.slot:
                self._runner.copy_slot(admission.donor, admission.slot)
            self.stats.prompt_tokens += admission.prompt_tokens
            self.stats.reused_prompt_tokens += admission.reused_tokens

    def _prefill(self, chunk: dict[int, int]) -> list[Sequence]:
        cache, prefixes, started = self._cache, self._cache.prefixes, []
        slots = cache.pad(chunk, cache.size.prefill_rows)
        counts = np.array([chunk.get(slot, 0) for slot in slots], np.int32)
        first_tokens = self._runner.prefill(
            cache.batch(slots, chunk), prefixes.cached[slots], counts
        )
        prefixes.cached[slots] += counts
        for slot, token in zip(slots, first_tokens.tolist(), strict=True):
            if slot in chunk and token == NOT_FINITE:
                self._fail(slot)
            elif slot in chunk and not cache.unread(slot):
                prefixes.tokens[slot, prefixes.cached[slot]] = token
                cache.running[slot].take([token])
                started.append(cache.running[slot])
        return started

    def _decode(self) -> list[Sequence]:
        cache = self._cache
        by_shard = [cache.decoding(shard) for shard in cache.shards]
        if not (live := set(itertools.chain(*by_shard))):
            return []
        running = max(map(len, by_shard))
        plan = self._policy.plan(running)
        steps = int(np.clip(MULTI_STEP_SECONDS / self._step_seconds, 1, MOST_STEPS))
        if plan.single_step or len(live) < self.running:  # A prompt waits for its next chunk.
            steps = 1
        slots = cache.pad(live, plan.shape.rows)
        output, self._step_seconds = self._runner.decode(
            plan.shape, cache.batch(slots, live), plan.budget, steps
        )
        self._policy.learn(plan, running, output, self._step_seconds)
        self.latest_k = int(output.verified[-1].max())
        rows = zip(
            slots, output.tokens.swapaxes(0, 1).tolist(), output.verified.T.tolist(), strict=True
        )
        return [self._absorb(*row) for row in rows if row[0] in live]

    def _absorb(self, slot: int, blocks: list[list[int]], verified: list[int]) -> Sequence:
        sequence = self._cache.running[slot]
        for block, drafts in zip(blocks, verified, strict=True):
            tokens = [token for token in block if token != NO_TOKEN]
            self._cache.prefixes.append(slot, tokens)
            if (sound := [t for t in tokens if t != NOT_FINITE]) and not sequence.finish_reason:
                self.stats.count_step(drafts, sequence.take(sound, drafts) - 1)
            if NOT_FINITE in tokens:
                self._fail(slot)
        return sequence

    def _fail(self, slot: int) -> None:
        """A NaN is never merely stale: it would spoil the slot's next row too."""
        self._runner.clear_slot(slot)
        self._cache.prefixes.forget(slot)
        if not self._cache.running[slot].finish_reason:  # A stop string may have come first.
            self._failed.append(self._cache.running.pop(slot))


def _make_policy(model: TargetModel, config: EngineConfig) -> Policy:
    k = config.longest_chain
    if config.drafter is None or not k or config.k != "auto" or config.draft_budget is not None:
        return FixedPolicy(k, config.draft_budget)
    machine = machine_key(), thread_count(), model.describe_devices()
    return AutoPolicy(
        k, model.compute.backend, repr((machine, model.config, config.drafter.settings))
    )
