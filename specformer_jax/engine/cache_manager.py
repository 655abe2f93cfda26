"""The host's record of what each slot of the device's memory holds."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from specformer_jax.engine.cache_size import Size
from specformer_jax.engine.sequence import Job
from specformer_jax.engine.state import Rows
from specformer_jax.sampling.params import Sampling
from specformer_jax.sampling.sampler import RowSampling

_IDLE = Sampling()


class Slots:
    """Slots are numbered across the whole data axis. A free one keeps its tokens, for reuse."""

    def __init__(self, size: Size) -> None:
        self.size = size
        self.jobs: dict[int, Job] = {}  # In order of arrival.
        self.tokens = np.zeros((size.rows, size.capacity), np.int32)
        # How many tokens the models have read. The one after them is known too.
        self.cached = np.zeros(size.rows, np.int32)

    def of_shard(self, shard: int) -> range:
        return range(shard * self.size.slots, (shard + 1) * self.size.slots)

    def free(self, shard: int) -> list[int]:
        return [slot for slot in self.of_shard(shard) if slot not in self.jobs]

    def decoding(self, shard: int) -> list[int]:
        return [s for s in self.of_shard(shard) if s in self.jobs and self.jobs[s].tokens]

    def prompting(self, shard: int) -> int | None:
        waiting = (
            s for s, job in self.jobs.items() if not job.tokens and s in self.of_shard(shard)
        )
        return next(waiting, None)

    def reusable(self, prompt: Sequence[int], shard: int) -> dict[int, int]:
        """For each slot of the shard, how many of the prompt's positions it has cached."""
        slots = self.of_shard(shard)
        same = self.tokens[slots.start : slots.stop, : len(prompt)] == np.asarray(prompt)
        common = np.where(same.all(axis=1), len(prompt), same.argmin(axis=1))
        # A drafter's entry depends on the next token too, so that must be common as well.
        usable = np.clip(common - 1, 0, self.cached[slots.start : slots.stop])
        return dict(zip(slots, usable.tolist(), strict=True))

    def occupy(self, slot: int, job: Job, cached: int) -> None:
        self.jobs[slot] = job
        self.tokens[slot, : len(job.request.prompt)] = job.request.prompt
        self.cached[slot] = cached

    def append(self, slot: int, tokens: Sequence[int]) -> None:
        """Records a step's tokens, even those past a stop string: the device has read them."""
        start = self.cached[slot] + 1
        self.tokens[slot, start : start + len(tokens)] = tokens
        self.cached[slot] += len(tokens)

    def rows(self, slots: Int[np.ndarray, " batch"], live: Sequence[int]) -> Rows:
        """The others only fill the batch: they gain nothing, and their cached part stays."""
        chosen = set(live)
        requests = [self.jobs[slot].request if slot in chosen else None for slot in slots]
        prompt_lengths = [len(request.prompt) if request else 0 for request in requests]
        return Rows._make(
            [
                (slots % self.size.slots).astype(np.int32),
                self.tokens[slots],
                np.maximum(self.cached[slots] + 1, prompt_lengths).astype(np.int32),
                np.array([request.limit if request else 0 for request in requests], np.int32),
                np.array([request is not None for request in requests]),
                RowSampling.of([request.sampling if request else _IDLE for request in requests]),
            ]
        )
