"""Which sequence has which slot of the KV cache, and the batches that are made of them."""

from collections.abc import Collection

import numpy as np

from specformer_jax.engine.cache_size import CacheSize
from specformer_jax.engine.prefix_cache import PrefixCache
from specformer_jax.engine.sequence import Sequence
from specformer_jax.engine.state import BatchState
from specformer_jax.sampling.metadata import SamplingMetadata
from specformer_jax.sampling.params import Sampling

_IDLE = Sampling()


class CacheManager:
    """Slots are numbered across the whole data axis, shard after shard."""

    def __init__(self, size: CacheSize, is_recurrent: bool = False) -> None:
        self.size, self.prefixes = size, PrefixCache(size, is_recurrent)
        self.running: dict[int, Sequence] = {}  # By slot, in order of arrival.
        self.shards = [range(i * size.slots, (i + 1) * size.slots) for i in range(size.shards)]

    def free(self, shard: range) -> list[int]:
        return [slot for slot in shard if slot not in self.running]

    def prefilling(self, shard: range) -> list[int]:
        return [slot for slot, row in self.running.items() if slot in shard and not row.tokens]

    def decoding(self, shard: range) -> list[int]:
        return [slot for slot, row in self.running.items() if slot in shard and row.tokens]

    def unread(self, slot: int) -> int:
        """Of its prompt's tokens."""
        return len(self.running[slot].request.prompt) - int(self.prefixes.cached[slot])

    def pad(self, live: Collection[int], rows: int) -> list[int]:
        """`rows` slots of each shard: the live ones, and the shortest others to fill up."""
        ranked = (
            sorted(shard, key=lambda slot: (slot not in live, self.prefixes.cached[slot]))
            for shard in self.shards
        )
        return [slot for shard in ranked for slot in sorted(shard[:rows])]

    def rows(self, slots: list[int], live: Collection[int]) -> list[Sequence | None]:
        return [self.running[slot] if slot in live else None for slot in slots]

    def batch(self, slots: list[int], live: Collection[int]) -> BatchState:
        requests = [row.request if row else None for row in self.rows(slots, live)]
        cached = self.prefixes.cached[slots].tolist()
        # A drafter writes from two before the length, which for the others must be past the cache.
        lengths = [
            max(count + 1, len(request.prompt)) if request else count + 2
            for count, request in zip(cached, requests, strict=True)
        ]
        return BatchState._make(
            [
                np.array(slots, np.int32) % self.size.slots,
                self.prefixes.tokens[slots],
                np.array(lengths, np.int32),
                np.array([request.limit if request else 0 for request in requests], np.int32),
                np.array([request is not None for request in requests]),
                SamplingMetadata.of(
                    [request.sampling if request else _IDLE for request in requests]
                ),
            ]
        )
