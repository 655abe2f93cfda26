"""Holds a cache of one size on the devices, and runs compiled programs on it."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jaxtyping import Array, Int

from specformer_jax.engine.cache_size import CacheSize
from specformer_jax.engine.programs import Programs
from specformer_jax.engine.speculation.budget import DraftBudget, StepShape
from specformer_jax.engine.state import NO_TOKEN, BatchState, CacheState, StepOutput, Weights
from specformer_jax.ops.machine import return_freed_memory
from specformer_jax.sampling.metadata import SamplingMetadata
from specformer_jax.sampling.params import Sampling


def dummy_batch(size: CacheSize, rows: int, running: int = 0, context: int = 2) -> BatchState:
    """To compile for, and to time. `rows` and `running` are those of one shard."""
    slot = np.tile(np.arange(rows, dtype=np.int32), size.shards)
    tokens = np.random.default_rng(0).integers(100, size=(len(slot), size.capacity), dtype=np.int32)
    lengths = (np.full_like(slot, length) for length in (context, size.length))
    sampling = SamplingMetadata.of([Sampling()] * len(slot))
    return BatchState._make([slot, tokens, *lengths, slot < running, sampling])


class ModelRunner:
    """Compiles everything at once, so that no prompt or acceptance pattern ever waits for it."""

    def __init__(
        self,
        programs: Programs,
        weights: Weights,
        size: CacheSize,
        shapes: Sequence[StepShape],
        reads_prompts: bool = True,
    ) -> None:
        self.size, self._weights = size, weights
        self._cache: CacheState | None = None
        self._clear_slot = programs.clear_slot()  # Only a damaged model needs it compiled.
        layout = programs.cache_layout(size.slots, size.capacity)
        compile_ = programs.decoder.model.compute.backend.compile
        # Tracing needs the interpreter and compiling does not, so the two overlap.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            decode = {}
            for shape in sorted(shapes, key=lambda shape: -shape.k):  # The quickest come last.
                inputs = dummy_batch(size, shape.rows), DraftBudget.of(shape), np.int32(0)
                lowered = programs.decode(shape).lower(weights, layout, *inputs)
                decode[shape] = pool.submit(compile_, lowered)
            if reads_prompts:
                batch = dummy_batch(size, size.prefill_rows)
                lowered = programs.prefill().lower(weights, layout, batch, batch.slot, batch.slot)
                self._prefill = compile_(lowered)
            if reads_prompts and size.slots > 1:
                pairs = np.zeros((size.shards, 2), np.int32)
                self._copy_slot = programs.copy_slot().lower(layout, pairs).compile()
            self._new_cache = programs.new_cache(size.slots, size.capacity).lower().compile()
        self._decode = {shape: future.result() for shape, future in decode.items()}
        return_freed_memory()

    def allocate(self, fill: Callable[[Array], Array] = lambda zeros: zeros) -> None:
        self._cache = jax.tree.map(fill, self._new_cache())

    def release(self) -> None:
        self._cache = None

    def prefill(
        self, batch: BatchState, start: Int[np.ndarray, " rows"], count: Int[np.ndarray, " rows"]
    ) -> Int[np.ndarray, " rows"]:
        self._cache, first_tokens = self._prefill(self._weights, self._cache, batch, start, count)
        return np.asarray(first_tokens)

    def decode(
        self, shape: StepShape, batch: BatchState, budget: DraftBudget, steps: int
    ) -> tuple[StepOutput, float]:
        """The steps that were taken, and the seconds that each took."""
        began, inputs = time.perf_counter(), (batch, budget, np.int32(steps))
        self._cache, output = self._decode[shape](self._weights, self._cache, *inputs)
        output = jax.device_get(output)
        steps = int((output.tokens[..., 0] != NO_TOKEN).any(axis=1).sum())
        return StepOutput._make(x[:steps] for x in output), (time.perf_counter() - began) / steps

    def copy_slot(self, source: int, target: int) -> None:
        pairs = np.zeros((self.size.shards, 2), np.int32)
        pairs[target // self.size.slots] = source % self.size.slots, target % self.size.slots
        self._cache = self._copy_slot(self._cache, pairs)

    def clear_slot(self, slot: int) -> None:
        slots = np.full(self.size.shards, self.size.slots, np.int32)
        slots[slot // self.size.slots] = slot % self.size.slots
        self._cache = self._clear_slot(self._cache, slots)
