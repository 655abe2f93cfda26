"""Times real decode steps on random weights. A step costs the same whatever it accepts."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specformer_jax.bench.timing import interleave
from specformer_jax.drafters.base import TrainedSettings
from specformer_jax.drafters.formats.head import Head
from specformer_jax.engine.cache_size import CacheSize
from specformer_jax.engine.model_runner import ModelRunner
from specformer_jax.engine.programs import Programs
from specformer_jax.engine.speculation.budget import StepShape
from specformer_jax.engine.speculation.step_costs import Trial
from specformer_jax.engine.state import Weights
from specformer_jax.engine.step import Decoder
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.mesh import DATA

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
    """Runs the engine's own programs, one batch size at a time."""

    def __init__(
        self, model: TargetModel, head: TrainedSettings, lengths: Sequence[int], context: int
    ) -> None:
        self._model, self._lengths, self._context = model, sorted(lengths), max(context, 2)
        self._drafter, variables = Head.random(head, model).bind(model)
        self._weights = Weights(model.params, variables)

    def measure(self, batch: int, rounds: int) -> Iterator[StepCost]:
        results = interleave(self.trials(batch), [None], rounds)
        seconds = {k: [time for (time,) in times] for k, times in results.items()}
        for k, times in seconds.items():
            yield StepCost(batch, k, times, np.divide(times, seconds[0]).tolist())

    def trials(self, batch: int) -> dict[int, Callable[[None], float]]:
        """For each `k`, a function that gives the seconds a step. They hold a cache in turns."""
        model, shards = self._model, self._model.mesh.shape[DATA]
        rows, length = -(-batch // shards), self._context + STEPS * (self._lengths[-1] + 1) + 1
        size = CacheSize(shards, rows, length, self._lengths[-1] + 1)

        def time_steps(runner: ModelRunner, shape: StepShape, _: None) -> float:
            runner.allocate(_fill_with_noise)
            try:
                Trial(shape, rows).seconds(runner, self._context)  # To warm up.
                return Trial(shape, rows).seconds(runner, self._context, STEPS)
            finally:
                runner.release()

        trials: dict[int, Callable[[None], float]] = {}
        for drafter, lengths in ((None, [0]), (self._drafter, self._lengths)):
            programs = Programs(Decoder(model.module, drafter), model.mesh)
            shapes = [StepShape(rows, k) for k in lengths]
            runner = ModelRunner(programs, self._weights, size, shapes, reads_prompts=False)
            trials |= {shape.k: partial(time_steps, runner, shape) for shape in shapes}
        return trials


@jax.jit(donate_argnums=0)
def _fill_with_noise(x: Array) -> Array:
    """Chips run faster on zeros than on real data."""
    return x + jnp.sin(jnp.arange(np.prod(x.shape[1:]))).reshape(x.shape[1:]).astype(x.dtype)
