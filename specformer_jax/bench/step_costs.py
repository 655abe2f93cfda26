"""Times real decode steps on random weights. A step costs the same whatever it accepts."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from jaxtyping import Array

from specformer_jax.bench.timing import interleave
from specformer_jax.drafters.base import TrainedSettings
from specformer_jax.drafters.formats.head import Head
from specformer_jax.engine.programs import Programs
from specformer_jax.engine.state import Memory, Rows
from specformer_jax.engine.step import NO_TOKEN, Decoder, Weights
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.mesh import DATA
from specformer_jax.sampling.params import Sampling
from specformer_jax.sampling.sampler import RowSampling

STEPS = 16


@dataclass(frozen=True)
class StepCost:
    """Measured, once a round. `k = 0` is plain decoding, with no drafter."""

    batch: int
    k: int
    seconds: list[float]
    # Each round's time over that round's plain step.
    over_plain: list[float]

    @property
    def theta(self) -> float:
        return statistics.median(self.over_plain)

    def modelled_speedup(self, acceptance: float) -> float:
        """If each draft is right with this probability, given that those before it are."""
        return sum(acceptance**j for j in range(self.k + 1)) / self.theta


class StepTimer:
    """Compiles every program in the background at once, and times one batch size at a time."""

    def __init__(
        self,
        model: TargetModel,
        head: TrainedSettings,
        batches: Sequence[int],
        depths: Sequence[int],
        context: int,
    ) -> None:
        self._model, self._context, self._batches = model, context, batches
        self._depths = sorted({0, *depths})
        self._capacity = context + STEPS * (max(depths) + 1) + 1
        drafter, variables = Head.random(head, model).bind(model)
        self._weights = Weights(model.params, variables)
        self._plain = Programs(Decoder(model.module, None), model.mesh)
        self._drafting = Programs(Decoder(model.module, drafter), model.mesh)

    def measure(self, rounds: int) -> Iterator[StepCost]:
        for batch in self._batches:
            results = interleave(self.trials(batch), [None], rounds)
            seconds = {k: [time for (time,) in times] for k, times in results.items()}
            for k, times in seconds.items():
                yield StepCost(batch, k, times, np.divide(times, seconds[0]).tolist())

    def trials(self, batch: int) -> dict[int, Callable[[None], float]]:
        """For each `k`, a warmed-up function that gives the seconds a step. They share a cache."""
        programs, rows = self._programs[batch], self._rows(batch)
        memory = self._drafting.new_memory(int(rows.slot.max()) + 1, self._capacity)()
        caches, drafter = jax.tree.map(_fill_with_noise, memory)

        def trial(k: int, _: None) -> float:
            nonlocal caches, drafter
            began = time.perf_counter()
            memory = Memory(caches, drafter if k else ())
            memory, blocks = programs[k].result()(self._weights, memory, rows, np.int32(STEPS))
            steps = int((np.asarray(blocks)[0, :, 0] != NO_TOKEN).sum())
            caches, drafter = memory.caches, memory.drafter if k else drafter
            return (time.perf_counter() - began) / steps

        for k in programs:
            trial(k, None)
        return {k: partial(trial, k) for k in programs}

    @cached_property
    def _programs(self) -> dict[int, dict[int, Future[Compiled]]]:
        # All compilation ends first: it runs trials on the device, which would disturb a timing.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return {
                batch: {k: self._compile(pool, batch, k) for k in self._depths}
                for batch in self._batches
            }

    def _compile(self, pool: ThreadPoolExecutor, batch: int, k: int) -> Future[Compiled]:
        programs, rows = self._drafting if k else self._plain, self._rows(batch)
        memory = programs.memory_layout(int(rows.slot.max()) + 1, self._capacity)
        return pool.submit(
            programs.burst(k).lower(self._weights, memory, rows, np.int32(0)).compile
        )

    def _rows(self, batch: int) -> Rows:
        shards = self._model.mesh.shape[DATA]
        slots = -(-batch // shards)
        count, rng = slots * shards, np.random.default_rng(0)
        tokens = rng.integers(self._model.config.vocab_size, size=(count, self._capacity))
        each = np.ones(count, np.int32)
        slot = np.arange(count, dtype=np.int32) % slots
        numbers = [slot, tokens.astype(np.int32), each * self._context, each * self._capacity]
        return Rows._make([*numbers, each > 0, RowSampling.of([Sampling()] * count)])


@jax.jit(donate_argnums=0)
def _fill_with_noise(x: Array) -> Array:
    """Chips run faster on zeros than on real data."""
    return x + jnp.sin(jnp.arange(np.prod(x.shape[1:]))).reshape(x.shape[1:]).astype(x.dtype)
