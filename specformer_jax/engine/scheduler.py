"""Continuous batching in static shapes: a slot is refilled as soon as its row ends."""

import time
from collections import Counter, deque

import numpy as np

from specformer_jax.engine.cache_manager import Slots
from specformer_jax.engine.cache_size import Size, Sizer
from specformer_jax.engine.model_runner import Runner
from specformer_jax.engine.programs import Programs
from specformer_jax.engine.sequence import Job
from specformer_jax.engine.speculation_policy import DepthChooser
from specformer_jax.engine.stats import Stats
from specformer_jax.engine.step import LONGEST_BURST, NO_TOKEN, Weights

# How long the device runs before the host streams text and looks for new requests.
BURST_SECONDS = 0.08
# After so many prompt chunks the running rows get a step, so that a long prompt cannot stall them.
CHUNKS_A_TICK = 32
# Copying a slot costs about as much as reading one prompt token for each so many of its positions.
POSITIONS_COPIED_PER_TOKEN = 48


class Scheduler:
    """Not thread-safe: one thread submits, cancels and ticks."""

    def __init__(
        self, programs: Programs, weights: Weights, sizer: Sizer, chooser: DepthChooser
    ) -> None:
        self.sizer, self.chooser = sizer, chooser
        self.stats = Stats()
        self.queue: deque[Job] = deque()
        self.k = 0  # Of the latest step.
        self._programs, self._weights = programs, weights
        self._chunk = programs.decoder.model.compute.backend.prompt_chunk
        self._slots = Slots(Size(shards=0, slots=0, length=0, spare=0))
        self._runner: Runner
        self._rows_asked = 0
        self._step_seconds = BURST_SECONDS

    @property
    def running(self) -> int:
        return len(self._slots.jobs)

    @property
    def busy(self) -> bool:
        return bool(self.queue or self.running)

    def submit(self, job: Job) -> None:
        self.queue.append(job)

    def cancel(self, job: Job) -> None:
        if job in self.queue:
            self.queue.remove(job)
        self._slots.jobs = {
            slot: other for slot, other in self._slots.jobs.items() if other is not job
        }

    def cancel_all(self) -> None:
        self.queue.clear()
        self._slots.jobs.clear()

    def reserve(self, rows: int, length: int) -> None:
        """Allocates and compiles for this much, unless that is there. No row may be running."""
        rows = min(rows, self.sizer.most_rows)
        if length <= self._slots.size.length and rows <= self._rows_asked:
            return
        began = time.perf_counter()
        rows, length = max(rows, self._rows_asked), max(length, self._slots.size.length)
        self.release()  # The old memory must go before the new is measured and made.
        size = self.sizer.size_for(rows, length)
        self._runner = Runner(self._programs, self._weights, size, self.chooser.depths)
        self._slots, self._rows_asked = Slots(size), max(rows, size.rows)
        self.stats.compile_seconds += time.perf_counter() - began

    def release(self) -> None:
        """Drops the running rows and the memory. The next tick makes new memory."""
        vars(self).pop("_runner", None)
        self._slots, self._rows_asked = Slots(Size(shards=0, slots=0, length=0, spare=0)), 0

    def forget_prefixes(self) -> None:
        """Makes what follows independent of what went before. No row may be running."""
        self._slots.cached[:] = 0

    def tick(self) -> list[Job]:
        """Does a short stretch of work. Returns the jobs that gained tokens."""
        if self.queue and not self.running:
            self.reserve(len(self.queue), max(job.request.limit for job in self.queue))
        try:
            started, more_prompts = self._read_prompts()
            # A first token is not kept waiting for a burst.
            return (
                started
                if started and not more_prompts
                else [*{*started, *self._decode(more_prompts)}]
            )
        except BaseException:
            self.release()  # An interrupted call may have consumed the donated memory.
            raise

    def _read_prompts(self) -> tuple[list[Job], bool]:
        began, slots, started = time.perf_counter(), self._slots, []
        shards = range(slots.size.shards)
        for _ in range(CHUNKS_A_TICK):
            # One prompt at a time for each shard, so that the next can reuse its prefix.
            for shard in sorted(shards, key=lambda shard: -len(slots.free(shard))):
                if slots.prompting(shard) is None:
                    self._admit(shard)
            live = [slot for shard in shards if (slot := slots.prompting(shard)) is not None]
            if live:
                started += self._read_chunk(live)
            else:
                break
        self.stats.prompt_seconds += time.perf_counter() - began
        return started, bool(live)

    def _admit(self, shard: int) -> None:
        slots, size = self._slots, self._slots.size
        free = slots.free(shard)
        # A row that is too long for this memory waits until the others end and it can grow.
        if not (free and self.queue and self.queue[0].request.limit <= size.length):
            return
        job = self.queue.popleft()
        reusable = slots.reusable(job.request.prompt, shard)
        slot, donor = max(free, key=reusable.__getitem__), max(reusable, key=reusable.__getitem__)
        if reusable[donor] - reusable[slot] > size.capacity // POSITIONS_COPIED_PER_TOKEN:
            self._runner.copy_slot(shard, donor % size.slots, slot % size.slots)
        else:
            donor = slot
        slots.occupy(slot, job, reusable[donor])
        self.stats.prompt_tokens += len(job.request.prompt)
        self.stats.reused_prompt_tokens += reusable[donor]

    def _read_chunk(self, live: list[int]) -> list[Job]:
        slots, started = self._slots, []
        batch = np.arange(slots.size.shards) * slots.size.slots
        batch[np.array(live) // slots.size.slots] = live
        first_tokens = self._runner.prefill(slots.rows(batch, live), slots.cached[batch])
        for slot in live:
            job, token = slots.jobs[slot], int(first_tokens[slot // slots.size.slots])
            slots.cached[slot] = min(slots.cached[slot] + self._chunk, len(job.request.prompt))
            if slots.cached[slot] == len(job.request.prompt):
                slots.tokens[slot, slots.cached[slot]] = token
                job.take([token])
                started.append(job)
                self._retire_if_finished(slot)
        return started

    def _decode(self, single_step: bool) -> list[Job]:
        began, slots = time.perf_counter(), self._slots
        by_shard = [slots.decoding(shard) for shard in range(slots.size.shards)]
        live = [slot for part in by_shard for slot in part]
        if not live:
            return []
        running = max(map(len, by_shard))
        width = next(w for w in slots.size.widths if w >= running)
        batch: list[int] = []
        for shard, part in enumerate(by_shard):
            fillers = sorted(set(slots.of_shard(shard)) - set(part), key=slots.cached.__getitem__)
            batch += sorted(part + fillers[: width - len(part)])
        steps = int(np.clip(BURST_SECONDS / self._step_seconds, 1, LONGEST_BURST))
        self.k, steps = self.chooser.choose(running, 1 if single_step else steps)

        rows = slots.rows(np.array(batch), live)
        blocks, seconds = self._runner.burst(rows, self.k, steps)
        steps = int((blocks[..., 0] != NO_TOKEN).any(axis=0).sum())
        self._step_seconds = seconds / steps

        jobs, accepted = [slots.jobs[slot] for slot in live], Counter[int]()
        for slot, row in zip(live, blocks[np.asarray(rows.live), :steps].tolist(), strict=True):
            self._absorb(slot, row, accepted)
        self.chooser.learn(running, self.k, steps, seconds, accepted)
        self.stats.decode_seconds += time.perf_counter() - began
        return jobs

    def _absorb(self, slot: int, blocks: list[list[int]], accepted: Counter[int]) -> None:
        job, stats = self._slots.jobs[slot], self.stats
        for block in blocks:
            tokens = [token for token in block if token != NO_TOKEN]
            self._slots.append(slot, tokens)
            if job.finish_reason is None:
                taken = job.take(tokens, self.k)
                stats.tokens += taken
                stats.steps += 1
                stats.outcomes[self.k, taken - 1] += 1
                accepted[taken - 1] += 1
        self._retire_if_finished(slot)

    def _retire_if_finished(self, slot: int) -> None:
        if self._slots.jobs[slot].finish_reason:
            del self._slots.jobs[slot]
            self.stats.rows += 1
