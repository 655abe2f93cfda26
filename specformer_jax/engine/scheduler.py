"""Continuous batching with chunked prefill: who holds pages, and what the next call computes."""

import itertools
import statistics
from collections import Counter, deque
from collections.abc import Hashable

from specformer_jax.engine.kv_cache.block_manager import BlockManager
from specformer_jax.engine.kv_cache.pool_size import PoolSize
from specformer_jax.engine.schedule import Decode, Prefill, Running
from specformer_jax.engine.sequence import Sequence
from specformer_jax.engine.speculation.policy import Policy
from specformer_jax.engine.step import MAX_STEPS
from specformer_jax.ops.flat_batch import TILE

# One part in so many of a chunk is reserved for the oldest prompt. So many prompts may share it.
CHUNK_PARTS = 4
# Where nobody watches a stream, filling the batch comes first, for up to so many chunks.
CHUNKS_BETWEEN_STEPS = 32
# How long the device decodes before the host streams text and looks for new requests.
MULTI_STEP_SECONDS = 0.08
# So many times longer while no sequence is streamed or has a stop string.
UNWATCHED = 8
# The host's work on a call grows with its sequences. For each so many, a call of a small model
# takes one more step before it returns for a finished row or a prompt. No timing decides that.
SEQUENCES_PER_FORCED_STEP = 6
# A checkpoint ends a call for the whole batch, so with more sequences they lie further apart.
SEQUENCES_PER_CHECKPOINT_PAGE = 4


class _MustWait(Exception):  # noqa: N818, it is no error.
    """The next call depends on how the one in flight ends."""


class Scheduler:
    """It schedules a call while the last one still runs, by the most that that one can compute.

    `skips_padding`: a pass costs what its tokens cost, so decoding sequences can join a chunk.
    """

    def __init__(self, size: PoolSize, policy: Policy, skips_padding: bool) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, Running] = {}  # The oldest first.
        self.managers = [BlockManager(size) for _ in range(size.shards)]
        self.preemptions = 0
        # The widest batch so far, on one part of the data axis. Programs are compiled up to it.
        self.width = 1
        self.job_batch_size = size.job_batch_size or size.batch_size
        self._size, self._policy = size, policy
        is_ragged = skips_padding and not size.is_recurrent
        self._most_decoding_in_chunk = size.prefill_chunk // 2 if is_ragged else 0
        # Recurrent layers pad each prompt to the whole chunk, and attention only to a tile.
        tiles = 0 if size.is_recurrent else size.prefill_chunk // TILE
        self._most_prompts_in_chunk = max(CHUNK_PARTS, tiles)
        self._chunks_since_step = 0
        self._in_flight: deque[Prefill | Decode] = deque()
        # Those that wait for a running prompt to be computed up to a position.
        self._followers: dict[Sequence, tuple[Running, int]] = {}

    @property
    def prefill_rows(self) -> int:
        return min(self.width, self._most_prompts_in_chunk + self._most_decoding_in_chunk)

    @property
    def usage(self) -> float:
        return statistics.fmean(manager.usage for manager in self.managers)

    def expect(self, sequences: int) -> None:
        """Rounded up, so that similar jobs share their programs."""
        rows = -(-sequences // self._size.shards)
        self.width = min(max(1 << (rows - 1).bit_length(), self.width), self._size.shard_batch_size)

    def schedule(self) -> Prefill | Decode | None:
        """None if there is nothing to do, or nothing until the call in flight has ended."""
        if self._in_flight and not self._can_run_ahead():
            return None
        try:
            self._admit()
            schedule = self._schedule_next()
        except _MustWait:
            return None
        if schedule:
            self._in_flight.append(schedule)
            for row, running in schedule.live.items():
                running.pending += schedule.counts[row]
                running.limit = schedule.limits[row]
        return schedule

    def finish_call(self) -> None:
        """The oldest in flight has ended. `advance` or `remove` follows for each of its rows."""
        schedule = self._in_flight.popleft()
        for row, running in schedule.live.items():
            running.pending -= schedule.counts[row]

    def advance(self, running: Running, computed: int) -> None:
        """After a call that computed so many more of its tokens."""
        blocks = running.blocks
        is_answer = blocks.computed >= running.prefill_end
        self.managers[running.shard].advance(blocks, blocks.computed + computed, is_answer)
        if running.sequence.finish_reason:
            self.remove(running)

    def remove(self, running: Running) -> None:
        """Pages that a call may still write are kept until it ends, since it may damage them."""
        sequence, running.is_leaving = running.sequence, True
        has_stopped = running.scheduled == running.blocks.computed or sequence.has_end_token
        if has_stopped and self.running.get(sequence) is running:
            del self.running[sequence]
            self.managers[running.shard].release(running.blocks)

    def abort(self, sequence: Sequence) -> None:
        self._followers.pop(sequence, None)
        if running := self.running.get(sequence):
            self.remove(running)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def drop_cache(self) -> None:
        self.running.clear()
        self._in_flight.clear()
        self.managers = [BlockManager(self._size) for _ in self.managers]

    def _can_run_ahead(self) -> bool:
        """Not for a lone sequence, whose successor would have to wait out a needless call."""
        last = self._in_flight[-1]
        if len(self.running) < 2 or (isinstance(last, Decode) and last.plan.is_single_step):
            return False
        return not any(
            each.is_leaving or each.sequence.needs_masks for each in self.running.values()
        )

    def _require_idle_devices(self) -> None:
        if self._in_flight:
            raise _MustWait

    # Admission.

    def _admit(self) -> None:
        """In order of arrival, but a request with few running sequences goes before one with more.

        It may even take the place of one of theirs.
        """
        self._followers = {
            sequence: (leader, end)
            for sequence, (leader, end) in self._followers.items()
            if self.running.get(leader.sequence) is leader and leader.blocks.computed < end
        }
        if not self.waiting:
            return
        self.expect(min(len(self.running) + len(self.waiting), self.job_batch_size))
        deferred: set[Hashable] = set()
        while len(deferred) < self._size.batch_size:
            shares = Counter(sequence.group for sequence in self.running)
            candidates = (sequence for sequence in self.waiting if sequence.group not in deferred)
            sequence = min(candidates, key=lambda each: shares[each.group], default=None)
            if sequence is None:
                return
            if self._waits_for_prefix(sequence):
                deferred.add(sequence.group)
            elif not self._start(sequence):
                [(largest, share)] = shares.most_common(1)
                if share <= shares[sequence.group] + 1:
                    return
                self._preempt(next(s for s in reversed(self.running) if s.group == largest))

    def _start(self, sequence: Sequence) -> bool:
        """On the emptiest shard, unless a cached prefix saves a chunk for each sequence more."""
        if len(self.running) == self._size.batch_size:
            return False
        chunk = self._size.prefill_chunk
        loads = [len(self._on(shard)) for shard in range(self._size.shards)]
        cached = {
            shard: self._cached_tokens(sequence, shard)
            for shard, load in enumerate(loads)
            if load < self.width
        }
        for shard in sorted(cached, key=lambda shard: loads[shard] * chunk - cached[shard]):
            # A spare page for each running sequence, or this one would soon be preempted.
            blocks = self.managers[shard].admit(sequence.all_tokens, cached[shard], loads[shard])
            if blocks:
                if self._size.holds_full_batch() and not sequence.is_streamed:
                    # All at once, so that what is evicted does not depend on the calls' timing.
                    self.managers[shard].grow({blocks: sequence.request.limit})
                self.waiting.remove(sequence)
                taken = {running.place for running in self._on(shard)}
                place = next(place for place in itertools.count(1) if place not in taken)
                length = len(sequence.all_tokens)
                self.running[sequence] = Running(sequence, shard, place, blocks, length)
                if not sequence.tokens:
                    sequence.cached_tokens, sequence.prompt_logprobs = cached[shard], []
                return True
        return False

    def _cached_tokens(self, sequence: Sequence, shard: int) -> int:
        if sequence.scores_prompt:  # The cache keeps no logits.
            return 0
        return self.managers[shard].cached_tokens(sequence.all_tokens)

    def _waits_for_prefix(self, sequence: Sequence) -> bool:
        """A prefix that another prompt is about to compute is worth waiting for."""
        if sequence in self._followers:
            return True
        if sequence.scores_prompt or len(sequence.all_tokens) <= self._size.page_size:
            return False
        prompts = (
            each for each in self.running.values() if each.blocks.computed < each.prefill_end
        )
        for leader in prompts:
            end = self.managers[leader.shard].will_cache(leader.blocks, sequence.all_tokens)
            if end and end > self._cached_tokens(sequence, leader.shard):
                self._followers[sequence] = leader, end
                return True
        return False

    def _preempt(self, sequence: Sequence) -> None:
        """It is prefilled again later, from what is then left of its pages, to the same tokens."""
        self._require_idle_devices()
        self.remove(self.running[sequence])
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    # The next call.

    def _schedule_next(self) -> Prefill | Decode | None:
        decoding = [running for running in self.running.values() if running.is_decoding]
        is_watched = any(running.sequence.is_streamed for running in decoding)
        patience = self._fewest_steps() if is_watched else CHUNKS_BETWEEN_STEPS
        is_steps_turn = decoding and self._chunks_since_step >= patience
        if len(decoding) < len(self.running) and not is_steps_turn:
            chunk = self._schedule_prefill()
            self._chunks_since_step = self._chunks_since_step + 1 if decoding else 0
            return chunk
        steps = self._schedule_decode() if decoding else None
        self._chunks_since_step = 0
        return steps

    def _schedule_prefill(self) -> Prefill | None:
        rows: list[Running | None] = []
        counts: dict[Running, int] = {}
        for shard in range(self._size.shards):
            while not self._reserve(shard, own := self._share_chunk(self._on(shard))):
                self._preempt(self._on(shard)[-1].sequence)
            rows += [*own, *[None] * (self.prefill_rows - len(own))]
            counts |= own
        if not counts:
            return None

        def limit(running: Running) -> int:
            return running.next_limit if running.is_decoding else running.prefill_end + 1

        return Prefill(
            rows,
            counts=[counts[row] if row else 0 for row in rows],
            limits=[limit(row) if row else 0 for row in rows],
            state_copies=self._state_copies(),
            starts=[row.scheduled if row else 0 for row in rows],
        )

    def _share_chunk(self, running: list[Running]) -> dict[Running, int]:
        """The shortest prompts go first, but a part of the chunk is reserved for the oldest."""
        left = {
            each: min(each.prefill_end, each.next_limit - 1) - each.scheduled
            for each in running
            if not each.is_decoding
        }
        if not left:
            return {}
        rank = dict(left)
        for sequence, (leader, _) in self._followers.items():  # It may hold up a shorter one.
            if leader in rank:
                rank[leader] = min(rank[leader], len(sequence.all_tokens) - leader.scheduled)
        # A job's sequences would lose their drafts in a chunk, and gain nothing that anyone sees.
        streams = [each for each in running if each.is_decoding and each.sequence.is_streamed]
        joining = self._most_decoding_in_chunk if self._fewest_steps() == 1 else 0
        counts = dict.fromkeys(streams[:joining], 1)
        chunk, (oldest, *others) = self._size.prefill_chunk, left
        chosen = [oldest, *sorted(others, key=rank.__getitem__)[: self._most_prompts_in_chunk - 1]]
        counts[oldest] = min(left[oldest], chunk // CHUNK_PARTS)
        for each in sorted(chosen, key=rank.__getitem__):
            room = chunk - sum(counts.values())
            counts[each] = min(counts.get(each, 0) + room, left[each])
        return {each: count for each, count in counts.items() if count}

    def _schedule_decode(self) -> Decode | None:
        self._policy.prepare(self.width)
        while True:
            shards = [self._decoding_on(shard) for shard in range(self._size.shards)]
            if not (fullest := max(map(len, shards))):
                return None
            plan = self._policy.plan(fullest)
            decoding = [running for shard in shards for running in shard]
            needs_masks = any(running.sequence.needs_masks for running in decoding)
            steps = self._steps_for(decoding, plan.shape.k)
            if plan.is_single_step or needs_masks:
                self._require_idle_devices()
                steps = 1
            if steps := self._reserve_steps(shards, steps, plan.shape.k):
                break
        shape = plan.shape
        if needs_masks and not shape.k:
            shape = self._policy.masked_shape(fullest)
        self._plan_checkpoints(decoding)
        rows = [row for shard in shards for row in [*shard, *[None] * (shape.rows - len(shard))]]
        counts = [steps * (plan.shape.k + 1)] * len(rows)
        limits = [row.next_limit if row else 0 for row in rows]
        fewest = self._fewest_steps()
        return Decode(rows, counts, limits, self._state_copies(), plan, shape, steps, fewest)

    def _steps_for(self, decoding: list[Running], k: int) -> int:
        most = MAX_STEPS
        if self._size.window:  # Its pages must last for this call and the one in flight.
            most = min(most, max(self._size.max_tokens_per_call // (2 * (k + 1)), 1))
        sequences = (running.sequence for running in decoding)
        is_watched = any(each.is_streamed or each.request.sampling.stop for each in sequences)
        if len(decoding) < len(self.running) or not self._policy.step_seconds:
            return min(self._fewest_steps(), most) if is_watched else 1
        seconds = MULTI_STEP_SECONDS * (1 if is_watched else UNWATCHED)
        return min(max(int(seconds / self._policy.step_seconds), 1), most)

    def _fewest_steps(self) -> int:
        """That are worth the host's work on a call. It is 1 but for a small model's wide batch."""
        steps = len(self.running) // SEQUENCES_PER_FORCED_STEP
        return max(min(steps, self._size.steps_per_host_turn), 1)

    def _reserve_steps(self, shards: list[list[Running]], steps: int, k: int) -> int:
        """As many of them as the pool has pages for. With none, it has preempted a sequence."""
        for shard, decoding in enumerate(shards):
            while not self._reserve(shard, dict.fromkeys(decoding, steps * (k + 1))):
                if not (steps := steps // 2):
                    self._preempt(self._on(shard)[-1].sequence)
                    return 0
        return steps

    def _reserve(self, shard: int, counts: dict[Running, int]) -> bool:
        lengths = {
            running.blocks: min(running.scheduled + count, running.sequence.request.limit)
            for running, count in counts.items()
        }
        reach = self._size.max_tokens_per_call
        if self._size.window and any(n > each.computed + reach for each, n in lengths.items()):
            self._require_idle_devices()
        return self.managers[shard].grow(lengths)

    def _plan_checkpoints(self, decoding: list[Running]) -> None:
        """A streamed answer is likely to come back as part of the next prompt."""
        if not self._size.is_recurrent:
            return
        stride = self._size.page_size * -(-len(decoding) // SEQUENCES_PER_CHECKPOINT_PAGE)
        for running in decoding:
            if running.sequence.is_streamed and not running.blocks.checkpoints:
                running.blocks.checkpoints.add((running.scheduled // stride + 1) * stride)

    def _on(self, shard: int) -> list[Running]:
        return [running for running in self.running.values() if running.shard == shard]

    def _decoding_on(self, shard: int) -> list[Running]:
        return [running for running in self._on(shard) if running.is_decoding]

    def _state_copies(self) -> list[list[tuple[int, int]]]:
        copies = [manager.state_copies for manager in self.managers]
        for manager in self.managers:
            manager.state_copies = []
        return copies
