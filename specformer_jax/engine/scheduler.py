"""Continuous batching with chunked prefill: who gets a slot, and what the next pass reads."""

import itertools
from collections import deque
from typing import NamedTuple

from specformer_jax.engine.cache_manager import CacheManager
from specformer_jax.engine.cache_size import CacheSize
from specformer_jax.engine.sequence import Sequence

# Where nobody watches a stream, filling the batch comes first, for up to so many chunks.
CHUNKS_BETWEEN_STEPS = 32


class Admission(NamedTuple):
    slot: int
    # The slot to copy a prefix from, unless it is the same.
    donor: int
    prompt_tokens: int
    reused_tokens: int


class Scheduler:
    def __init__(self, chunk: int) -> None:
        self.waiting: deque[Sequence] = deque()
        self.cache = CacheManager(CacheSize())
        self._chunk, self._chunks_since_step = chunk, 0
        # Those that wait for a running prompt's prefix: its slot, itself, and how much of it.
        self._followers: dict[Sequence, tuple[int, Sequence, int]] = {}

    def remove(self, sequence: Sequence) -> None:
        running = self.cache.running
        self._followers.pop(sequence, None)
        if slots := [slot for slot, other in running.items() if other is sequence]:
            del running[slots[0]]
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def admit(self) -> list[Admission]:
        """Gives free slots to the first who wait, spread evenly over the shards."""
        cache, admitted = self.cache, []
        room = {shard: len(cache.free(shard)) for shard in cache.shards} if self.waiting else {}
        for sequence in list(itertools.islice(self.waiting, sum(room.values()))):
            prompt = sequence.request.prompt
            if sequence.request.limit > cache.size.length:
                break  # The others end first, and then the cache grows.
            shard = max(room, key=room.__getitem__)
            room[shard] -= 1
            if self._still_follows(sequence):
                continue
            shared = cache.prefixes.shared(prompt, shard)
            if sequence.request.scores_prompt:  # The cache keeps no logits.
                shared = dict.fromkeys(shared, 0)
            if self._starts_following(sequence, shared, shard):
                continue
            slot, donor = cache.prefixes.place(prompt, shared, cache.free(shard))
            self.remove(sequence)
            cache.running[slot] = sequence
            sequence.cached_tokens = len(prompt) - cache.unread(slot)
            admitted.append(Admission(slot, donor, len(prompt), sequence.cached_tokens))
        return admitted

    def next_chunk(self) -> dict[int, int]:
        """The prompt tokens that each slot reads next. Empty when it is a decode step's turn."""
        decoding = [sequence for sequence in self.cache.running.values() if sequence.tokens]
        patience = 1 if any(sequence.is_streamed for sequence in decoding) else CHUNKS_BETWEEN_STEPS
        chunk: dict[int, int] = {}
        if not decoding or self._chunks_since_step < patience:
            for shard in self.cache.shards:
                chunk |= self._share_chunk(self.cache.prefilling(shard))
        self._chunks_since_step = self._chunks_since_step + 1 if chunk and decoding else 0
        return chunk

    def _share_chunk(self, slots: list[int]) -> dict[int, int]:
        """The shortest prompts come first, but the oldest is sure of its share."""
        if not slots:
            return {}
        unread, rows, oldest = self.cache.unread, self.cache.size.prefill_rows, slots[0]
        counts = {oldest: min(unread(oldest), self._chunk // rows)}
        for slot in sorted([oldest, *sorted(slots[1:], key=unread)[: rows - 1]], key=unread):
            room = self._chunk - sum(counts.values())
            counts[slot] = min(counts.get(slot, 0) + room, unread(slot))
        return {slot: count for slot, count in counts.items() if count}

    def _starts_following(self, sequence: Sequence, shared: dict[int, int], shard: range) -> bool:
        """A prefix that another prompt is about to read is worth waiting for."""
        cache, prefixes = self.cache, self.cache.prefixes
        ready = max(min(count, prefixes.cached[slot]) for slot, count in shared.items())
        for slot in cache.prefilling(shard):
            count = min(shared[slot], len(cache.running[slot].request.prompt) - 1)
            if count - ready > prefixes.not_worth_copying:
                self._followers[sequence] = slot, cache.running[slot], count
                return True
        return False

    def _still_follows(self, sequence: Sequence) -> bool:
        if sequence not in self._followers:
            return False
        slot, leader, count = self._followers[sequence]
        return self.cache.running.get(slot) is leader and self.cache.prefixes.cached[slot] < count
