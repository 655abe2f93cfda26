"""Holds the memory of one size on the devices, and runs compiled programs on it."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Int

from specformer_jax.engine.cache_size import Size
from specformer_jax.engine.programs import Programs
from specformer_jax.engine.state import Rows
from specformer_jax.engine.step import Weights
from specformer_jax.ops.machine import return_freed_memory
from specformer_jax.sampling.params import Sampling
from specformer_jax.sampling.sampler import RowSampling

Blocks = Int[np.ndarray, "batch longest_burst time"]


def blank_rows(count: int, capacity: int) -> Rows:
    """Rows of the right shapes to compile for."""
    zeros = np.zeros(count, np.int32)
    tokens = np.zeros((count, capacity), np.int32)
    return Rows._make(
        [zeros, tokens, zeros, zeros, zeros > 0, RowSampling.of([Sampling()] * count)]
    )


class Runner:
    """Compiles everything at once, so that no prompt or acceptance pattern ever waits for it."""

    def __init__(
        self, programs: Programs, weights: Weights, size: Size, depths: Sequence[int]
    ) -> None:
        self._weights = weights
        layout = programs.memory_layout(size.slots, size.capacity)
        self._shards = shards = size.shards
        state = weights, layout
        one_each = blank_rows(shards, size.capacity)
        compile_ = programs.decoder.model.compute.backend.compile
        # Tracing needs the interpreter and compiling does not, so the two overlap.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            bursts = {}
            for width in size.widths:
                rows = blank_rows(shards * width, size.capacity)
                for k in sorted(depths, reverse=True):  # The quickest to compile come last.
                    lowered = programs.burst(k).lower(*state, rows, np.int32(0))
                    bursts[width, k] = pool.submit(compile_, lowered)
            lowered = programs.prefill().lower(*state, one_each, one_each.slot)
            prefill = pool.submit(compile_, lowered)
            new_memory = programs.new_memory(size.slots, size.capacity).lower().compile()
            if size.slots > 1:
                pairs = np.zeros((shards, 2), np.int32)
                self._copy_slot = programs.copy_slot().lower(layout, pairs).compile()
        self._prefill = prefill.result()
        self._bursts = {key: future.result() for key, future in bursts.items()}
        return_freed_memory()
        self._memory = new_memory()
        # What a call costs before its first step. It must not count against short bursts.
        self._overhead = {
            (width, k): min(
                self._call(blank_rows(shards * width, size.capacity), k, 0)[1] for _ in range(3)
            )
            for width, k in bursts
        }

    def prefill(self, rows: Rows, start: Int[np.ndarray, " shards"]) -> Int[np.ndarray, " shards"]:
        self._memory, first_tokens = self._prefill(self._weights, self._memory, rows, start)
        return np.asarray(first_tokens)

    def burst(self, rows: Rows, k: int, steps: int) -> tuple[Blocks, float]:
        """The tokens that each row kept at each step, and the seconds that the steps took."""
        blocks, seconds = self._call(rows, k, steps)
        overhead = self._overhead[len(rows.slot) // self._shards, k]
        return blocks, max(seconds - overhead, seconds / 10)

    def copy_slot(self, shard: int, source: int, target: int) -> None:
        pairs = np.zeros((self._shards, 2), np.int32)
        pairs[shard] = source, target
        self._memory = self._copy_slot(self._memory, pairs)

    def _call(self, rows: Rows, k: int, steps: int) -> tuple[Blocks, float]:
        program, began = self._bursts[len(rows.slot) // self._shards, k], time.perf_counter()
        self._memory, blocks = program(self._weights, self._memory, rows, np.int32(steps))
        return np.asarray(blocks), time.perf_counter() - began
