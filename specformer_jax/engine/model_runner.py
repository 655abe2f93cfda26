"""Holds a cache of one size on the devices, and runs compiled programs on it."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled, Lowered, Wrapped
from jaxtyping import Array, Int, PyTree

from specformer_jax.engine.cache_size import CacheSize
from specformer_jax.engine.programs import Programs
from specformer_jax.engine.speculation.budget import DraftBudget, StepShape
from specformer_jax.engine.state import (
    NO_TOKEN,
    BatchState,
    CacheState,
    PrefillOutput,
    Proposal,
    StepOutput,
    Weights,
)
from specformer_jax.platform.machine import return_freed_memory, thread_count
from specformer_jax.sampling.guidance import Guidance
from specformer_jax.sampling.logprobs import Logprobs
from specformer_jax.sampling.metadata import SamplingMetadata
from specformer_jax.sampling.params import Sampling


def dummy_batch(size: CacheSize, rows: int, running: int = 0, context: int = 2) -> BatchState:
    """To compile for, and to time. `rows` and `running` are those of one shard."""
    slot = np.tile(np.arange(rows, dtype=np.int32), size.shards)
    tokens = np.random.default_rng(0).integers(100, size=(len(slot), size.capacity), dtype=np.int32)
    lengths = (np.full_like(slot, length) for length in (context, size.length))
    sampling = SamplingMetadata.of([Sampling()] * len(slot))
    return BatchState._make([slot, tokens, *lengths, slot < running, sampling])


def no_proposal(rows: int, k: int) -> Proposal:
    drafts = np.full((rows, k), NO_TOKEN, np.int32)
    return Proposal._make([np.zeros(rows, np.int32), drafts, np.zeros((rows, k), np.float32)])


class ModelRunner:
    """Programs are compiled a kind at once, so that no prompt or acceptance pattern waits later.

    Guided programs serve the requests that ask more of the sampler: see `guided.py`.
    """

    def __init__(
        self,
        programs: Programs,
        weights: Weights,
        size: CacheSize,
        shapes: Sequence[StepShape],
    ) -> None:
        self.size, self._programs, self._weights = size, programs, weights
        self.vocab_size = programs.decoder.model.config.vocab_size
        self._shapes = sorted(shapes, key=lambda shape: -shape.k)  # The quickest come last.
        # A guided step without drafts takes a drafting shape, which saves programs.
        self._guided_shapes = [shape for shape in shapes if shape.k] or shapes
        self._compiled: dict[Hashable, Compiled] = {}
        self._cache: CacheState | None = None
        self._clear_slot = programs.clear_slot()  # Only a damaged model needs it compiled.
        self._compile_cache()

    def guided_shape(self, rows: int) -> StepShape:
        """The smallest for so many rows of a shard."""
        return min(shape for shape in self._guided_shapes if shape.rows >= rows)

    def compile_prefill(self, is_guided: bool = False) -> None:
        def lower() -> Lowered:
            batch = dummy_batch(self.size, self.size.prefill_rows)
            rows = len(batch.slot)
            guidance = Guidance.none(rows, rows, self.vocab_size) if is_guided else None
            return self._lower(self._programs.prefill(), batch, batch.slot, batch.slot, guidance)

        self._compile({("prefill", is_guided): lower})

    def compile_decode(self) -> None:
        def lower(shape: StepShape) -> Lowered:
            inputs = dummy_batch(self.size, shape.rows), DraftBudget.of(shape), np.int32(0)
            return self._lower(self._programs.decode(shape), *inputs)

        self._compile({("decode", shape): partial(lower, shape) for shape in self._shapes})

    def compile_guided_decode(self) -> None:
        def lower(half: str, shape: StepShape) -> Lowered:
            batch = dummy_batch(self.size, shape.rows)
            proposal = no_proposal(len(batch.slot), shape.k)
            if half == "propose":
                inputs = batch, DraftBudget.of(shape), proposal.drafts
                return self._lower(self._programs.propose(shape), *inputs)
            tokens = self.size.shards * shape.tokens
            guidance = Guidance.none(len(batch.slot), tokens, self.vocab_size)
            return self._lower(self._programs.verify(shape), batch, proposal, guidance)

        keys = [("verify", shape) for shape in self._guided_shapes]
        keys += [("propose", shape) for shape in self._guided_shapes if shape.k]
        self._compile({key: partial(lower, *key) for key in keys})

    def allocate(self, fill: Callable[[Array], Array] = lambda zeros: zeros) -> None:
        self._cache = jax.tree.map(fill, self._compiled["new cache"]())

    def release(self) -> None:
        self._cache = None

    @contextlib.contextmanager
    def cache_set_aside(self) -> Iterator[None]:
        """Programs that run meanwhile get a new cache, and leave nothing behind."""
        kept, self._cache = self._cache, None
        try:
            yield
        finally:
            self._cache = kept

    def prefill(
        self,
        batch: BatchState,
        start: Int[np.ndarray, " rows"],
        count: Int[np.ndarray, " rows"],
        guidance: Guidance | None = None,
    ) -> PrefillOutput:
        return self._run(("prefill", guidance is not None), batch, start, count, guidance)

    def decode(
        self, shape: StepShape, batch: BatchState, budget: DraftBudget, steps: int
    ) -> tuple[StepOutput, float]:
        """The steps that were taken, and the seconds that each took."""
        if self._cache is None:
            self.allocate(jax.block_until_ready)
        began = time.perf_counter()
        output = self._run(("decode", shape), batch, budget, np.int32(steps))
        steps = int((output.tokens[..., 0] != NO_TOKEN).any(axis=1).sum())
        return StepOutput._make(x[:steps] for x in output), (time.perf_counter() - began) / steps

    def propose(
        self,
        shape: StepShape,
        batch: BatchState,
        budget: DraftBudget,
        forced: Int[np.ndarray, "rows k"],
    ) -> Proposal:
        return self._run(("propose", shape), batch, budget, forced)

    def verify(
        self, shape: StepShape, batch: BatchState, proposal: Proposal, guidance: Guidance
    ) -> tuple[StepOutput, Logprobs]:
        return self._run(("verify", shape), batch, proposal, guidance)

    def drafter_state(self, slot: int) -> PyTree[np.ndarray]:
        """Each device of a model axis has a copy. This is the first one's."""
        shard, place = divmod(slot, self.size.slots)
        row = shard * self._programs.decoder.model.compute.shards * self.size.slots + place
        return jax.tree.map(lambda x: np.asarray(x[row]), self._cache and self._cache.drafter)

    def copy_slot(self, source: int, target: int) -> None:
        pairs = np.zeros((self.size.shards, 2), np.int32)
        pairs[target // self.size.slots] = source % self.size.slots, target % self.size.slots
        self._cache = self._compiled["copy"](self._cache, pairs)

    def clear_slot(self, slot: int) -> None:
        slots = np.full(self.size.shards, self.size.slots, np.int32)
        slots[slot // self.size.slots] = slot % self.size.slots
        self._cache = self._clear_slot(self._cache, slots)

    @cached_property
    def _layout(self) -> CacheState:
        return self._programs.cache_layout(self.size.slots, self.size.capacity)

    def _lower(self, program: Wrapped, *inputs: PyTree) -> Lowered:
        return program.lower(self._weights, self._layout, *inputs)

    def _compile_cache(self) -> None:
        programs, size = self._programs, self.size
        wanted = {"new cache": lambda: programs.new_cache(size.slots, size.capacity).lower()}
        if size.slots > 1:
            pairs = np.zeros((size.shards, 2), np.int32)
            wanted["copy"] = lambda: programs.copy_slot().lower(self._layout, pairs)
        self._compile(wanted)

    def _compile(self, wanted: Mapping[Any, Callable[[], Lowered]]) -> None:
        if not (missing := [key for key in wanted if key not in self._compiled]):
            return
        compile_ = self._programs.decoder.model.compute.backend.compile
        # Tracing needs the interpreter and compiling does not, so the two overlap.
        with ThreadPoolExecutor(thread_count()) as pool:
            futures = {key: pool.submit(compile_, wanted[key]()) for key in missing}
        self._compiled |= {key: future.result() for key, future in futures.items()}
        return_freed_memory()

    def _run(self, key: Hashable, *inputs: PyTree) -> Any:
        self._cache, output = self._compiled[key](self._weights, self._cache, *inputs)
        return jax.device_get(output)
