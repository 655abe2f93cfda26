"""The engine's programs, compiled for one pool when they are first wanted."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled, Traced, Wrapped
from jaxtyping import PyTree

from specformer_jax.engine import table_updates
from specformer_jax.engine.kv_cache.pool_size import PoolSize
from specformer_jax.engine.programs import CACHE, ROWS, Programs
from specformer_jax.engine.sequence_table import Rows
from specformer_jax.engine.speculation.budget import DraftBudget, StepShape
from specformer_jax.engine.speculation.memory import TableUpdate
from specformer_jax.engine.state import BatchState, CacheState, Chunk, Proposal, Weights
from specformer_jax.platform.machine import return_freed_memory, thread_count
from specformer_jax.sampling.processors import allow_all


class CompiledPrograms:
    """It holds shapes alone, so the devices need not exist. Rows are those of one shard."""

    def __init__(self, programs: Programs, weights: Weights, size: PoolSize) -> None:
        self.seconds = 0.0
        self._programs, self._size = programs, size
        self._weights = jax.tree.map(_layout_of, weights)
        self._vocab_size = programs.functions.model.config.vocab_size
        self._compiled: dict[Hashable, Compiled] = {}
        self.chunk_sizes = [size.prefill_chunk]
        # Where padding costs as much as tokens, a short prompt must not wait for a whole chunk.
        skips_padding = programs.functions.model.compute.backend.skips_padding
        if size.ridge_tokens < size.prefill_chunk and not skips_padding:
            self.chunk_sizes.insert(0, size.ridge_tokens)

    def __getitem__(self, key: Hashable) -> Compiled:
        return self._compiled[key]

    def can_take(self, weights: Weights) -> bool:
        def outline(tree: Weights) -> object:
            arrays, structure = jax.tree.flatten(tree)
            return structure, [(x.shape, x.dtype) for x in arrays]

        return outline(weights) == outline(self._weights)

    def compile_helpers(self) -> None:
        self._compile({})

    def compile_prefill(self, rows: int, has_extras: bool = False) -> None:
        variants = [(rows, has_extras, size) for size in self.chunk_sizes]
        self._compile({("prefill", *each): partial(self.prefill, *each) for each in variants})

    def compile_decode(self, shapes: Sequence[StepShape]) -> None:
        slowest_first = sorted(shapes, key=lambda shape: -shape.k)
        self._compile({("decode", shape): partial(self.decode, shape) for shape in slowest_first})

    def compile_masked_steps(self, shapes: Sequence[StepShape]) -> None:
        read = cache(self.read)
        wanted: dict[Hashable, Callable[[], Traced]] = {}
        for shape in shapes:
            if shape.k:
                wanted["propose", shape] = partial(self.propose, shape)
            wanted["read", shape] = partial(read, shape)
            wanted["accept", shape] = partial(self.accept, shape, partial(read, shape))
        self._compile(wanted)

    # Each program, traced.

    def prefill(self, rows: int, has_extras: bool = False, size: int | None = None) -> Traced:
        """The extras are masks, and the log probabilities of prompts."""
        zeros = self._zeros(rows)
        chunk = Chunk(zeros, zeros)
        if has_extras:
            chunk = Chunk(zeros, zeros, allow_all(len(zeros), self._vocab_size), zeros > 0)
        return self._trace(self._programs.prefill(size or self._size.prefill_chunk), rows, chunk)

    def decode(self, shape: StepShape) -> Traced:
        inputs = DraftBudget.of(shape), np.zeros(2, np.int32)
        return self._trace(self._programs.decode(shape), shape.rows, *inputs)

    def propose(self, shape: StepShape) -> Traced:
        inputs = DraftBudget.of(shape), self._proposal(shape).drafts
        return self._trace(self._programs.propose(shape), shape.rows, *inputs)

    def read(self, shape: StepShape) -> Traced:
        return self._trace(self._programs.read(shape), shape.rows, self._proposal(shape))

    def accept(self, shape: StepShape, read: Callable[[], Traced]) -> Traced:
        proposal, output = self._proposal(shape), self._programs.layout(read().out_info[-1], CACHE)
        masks = allow_all(self._size.shards * shape.tokens, self._vocab_size)
        inputs = proposal, output, masks, proposal.verified
        return self._trace(self._programs.accept(shape), shape.rows, *inputs)

    @cached_property
    def cache_layout(self) -> CacheState:
        shapes = jax.eval_shape(self._programs.new_cache(self._size.shape))
        return self._programs.layout(shapes, CACHE)

    @cached_property
    def _table_layout(self) -> BatchState:
        return self._programs.layout(table_updates.empty_table(self._size), ROWS)

    def _zeros(self, rows: int) -> np.ndarray:
        return np.zeros(self._size.shards * rows, np.int32)

    def _proposal(self, shape: StepShape) -> Proposal:
        return Proposal.none(self._size.shards * shape.rows, shape.k)

    def _trace(self, program: Wrapped, rows: int, *inputs: PyTree) -> Traced:
        state, idle = (self.cache_layout, self._table_layout), self._zeros(rows)
        return program.trace(self._weights, *state, Rows(idle, idle), *inputs)

    def _helpers(self) -> dict[Hashable, Callable[[], Traced]]:
        programs, size = self._programs, self._size
        helpers: dict[Hashable, Callable[[], Traced]] = {
            "new cache": lambda: programs.new_cache(size.shape).trace(),
            "admit": lambda: programs.admit.trace(
                self._table_layout, self._zeros(1), table_updates.idle_batch(size, size.shards)
            ),
            "edit pages": lambda: programs.edit_pages.trace(
                self._table_layout, table_updates.no_edits(size)
            ),
        }
        if size.is_recurrent:
            pairs = np.zeros((size.shards, 2), np.int32)
            helpers["copy state"] = lambda: programs.copy_state.trace(self.cache_layout, pairs)
        if (table := self._weights.memory) is not None:
            helpers["remember"] = lambda: programs.remember.trace(TableUpdate.blank(), table)
        return helpers

    def _compile(self, wanted: Mapping[Any, Callable[[], Traced]]) -> None:
        """The helpers come with the first."""
        if not self._compiled:
            wanted = {**wanted, **self._helpers()}
        if not (missing := [key for key in wanted if key not in self._compiled]):
            return
        backend, began = self._programs.functions.model.compute.backend, time.perf_counter()
        compile_one = partial(backend.compile, has_large_loops=self._size.is_recurrent)
        # Tracing needs the interpreter and compiling does not, so the two overlap.
        with ThreadPoolExecutor(thread_count()) as pool:
            futures = {key: pool.submit(compile_one, wanted[key]().lower()) for key in missing}
        self._compiled |= {key: future.result() for key, future in futures.items()}
        return_freed_memory()
        self.seconds += time.perf_counter() - began


def _layout_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
