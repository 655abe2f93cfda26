"""What a step costs on this machine, timed on the null page and kept between runs."""

import json
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from specformer_jax.engine.model_runner import ModelRunner, profiling_batch
from specformer_jax.engine.speculation.budget import DraftBudget, StepShape
from specformer_jax.engine.speculation.policy import batch_sizes
from specformer_jax.engine.state import NO_TOKEN, StepOutput
from specformer_jax.files.cache import read_cached, write_cached

FORMAT_VERSION = 7
CONTEXT = 256
DRAFTS_A_ROW = (0.5, 1, 2, 3, 4, 6, 8, 11)
# The rounds are spread over the first few starts, so that one busy moment cannot decide them.
ROUNDS_KEPT, ROUNDS_A_START, SECONDS_A_START = 9, 3, 5.0
CALLS_KEPT = 15
# Attention takes at most so many times as long as a product that reads as many bytes.
SLOWEST_ATTENTION = 1.5


class ProfilingRun(NamedTuple):
    shape: StepShape
    running: int
    chain: int = 0
    drafts: int = 0

    def seconds(self, runner: ModelRunner, context: int) -> float:
        batch = profiling_batch(runner.size, self.shape.rows, self.running, context)
        reward = -np.arange((self.shape.drafts or 0) + 1)  # Even for a draft that is sure to fail.
        budget = DraftBudget.of(
            self.shape, per_row=self.drafts / self.running, chain=self.chain, cost=reward
        )
        return runner.multi_step(self.shape, batch, budget, most_steps=1).seconds


class StepCosts:
    """Each program is timed with full rows. Idle rows save what they save in a plain step."""

    def __init__(
        self, seconds: dict[ProfilingRun, float], position_cost: float, depth: int
    ) -> None:
        """`position_cost` is the bytes of a cached position, as a share of the weights'."""
        self._seconds, self._depth = seconds, depth
        self._excess: deque[float] = deque(maxlen=CALLS_KEPT)
        widest = max(run.shape for run in seconds if not run.shape.k)
        rows, plain = np.array(
            sorted((t.running, s) for t, s in self._seconds.items() if t.shape == widest)
        ).T
        self._plain = partial(np.interp, xp=rows, fp=_never_falling(plain))
        self._seconds_a_position = SLOWEST_ATTENTION * position_cost * float(self._plain(1))

    @classmethod
    def measure(
        cls,
        runner: ModelRunner,
        shapes: Sequence[StepShape],
        skips_padding: bool,
        depth: int,
        record: Path,
    ) -> "StepCosts":
        runs = list(
            dict.fromkeys(
                _profiling_runs(
                    shapes, batch_sizes(max(shape.rows for shape in shapes)), skips_padding
                )
            )
        )
        rounds, began = json.loads(read_cached(record) or "[]"), time.perf_counter()
        context = max(min(CONTEXT, runner.size.max_length // 2), 2)
        for _ in range(min(ROUNDS_A_START, ROUNDS_KEPT - len(rounds))):
            runs[0].seconds(runner, context)  # The first after a pause is slow.
            rounds.append([run.seconds(runner, context) for run in runs])
            write_cached(record, json.dumps(rounds).encode())
            if time.perf_counter() - began > SECONDS_A_START:
                break
        # Whatever else the machine does only adds time, and often more than a step takes.
        least = np.min(rounds, axis=0).tolist()
        return cls(dict(zip(runs, least, strict=True)), runner.position_cost, depth)

    def step(self, shape: StepShape, running: int, chain: float = 0) -> float:
        """With chains of this length, of which nothing is verified."""
        full = self._seconds[ProfilingRun(shape, shape.rows, shape.k)]
        saved = self._plain(shape.rows) - self._plain(running)
        cost = full - saved - max(min(shape.k, self._depth) - chain, 0) * self.longer_chains(shape)
        return float(max(cost, self._plain(running) if shape.k else self._plain(1) / 2))

    def observe(
        self, shape: StepShape, running: int, context: float, output: StepOutput, seconds: float
    ) -> None:
        chain = float((output.drafts != NO_TOKEN).sum(axis=-1).max(axis=-1).mean())
        expected = self.step(shape, running, chain)
        # More than the context explains means a busier machine, which makes no draft cheaper.
        most = context * self._seconds_a_position
        if shape.k:
            drafts = output.verified[output.tokens[..., 0] != NO_TOKEN].mean() * running
            expected += float(self.verifying(shape, running, np.asarray(drafts)))
        excess = min((seconds - expected) / running, most)
        # Less may mean a cheaper chain, which makes no plain step cheaper.
        self._excess.append(max(excess, 0) if shape.k else excess)

    def context_cost(self, running: int) -> float:
        """What real contexts add to every step, over profiling's. Short ones make it negative."""
        excess = running * statistics.median(self._excess) if self._excess else 0.0
        return max(excess, -float(self._plain(running)) / 2)

    def longer_chains(self, shape: StepShape) -> float:
        """What one more draft for every row costs the drafter."""
        if (depth := min(shape.k, self._depth)) < 2:
            return 0.0
        longest, shortest = (
            self._seconds[ProfilingRun(shape, shape.rows, n)] for n in (shape.k, 1)
        )
        return max(longest - shortest, 0) / (depth - 1)

    def verifying(
        self, shape: StepShape, running: int, drafts: Float[np.ndarray, " points"]
    ) -> Float[np.ndarray, " points"]:
        """What so many drafts add to the target's pass. The first take the idle rows' places."""
        drafting = self.longer_chains(shape)
        # Of the two runs that verify nothing, the later one, with the whole chain, is kept.
        points = {
            run.drafts: seconds - min(run.chain, self._depth) * drafting
            for run, seconds in self._seconds.items()
            if run.shape == shape
        }
        counts, timed = np.array(sorted(points.items())).T
        seconds = _never_falling(timed)
        beyond = running + drafts - shape.rows
        in_place = self._plain(np.minimum(running + drafts, shape.rows)) - self._plain(running)
        return in_place + np.interp(beyond, counts, seconds - seconds[0])


def _never_falling(seconds: Float[np.ndarray, " points"]) -> Float[np.ndarray, " points"]:
    """A profiling run that took longer than a larger one was disturbed."""
    return np.minimum.accumulate(seconds[::-1])[::-1]


def _profiling_runs(
    shapes: Sequence[StepShape], sizes: list[int], skips_padding: bool
) -> Iterator[ProfilingRun]:
    yield from (ProfilingRun(StepShape(sizes[-1]), running) for running in sizes)
    for shape in sorted(shapes, key=lambda shape: (shape.rows, shape.k)):
        yield from (ProfilingRun(shape, shape.rows, chain) for chain in (min(shape.k, 1), shape.k))
        if shape.drafts and skips_padding:
            counts = (min(math.ceil(shape.rows * each), shape.drafts) for each in DRAFTS_A_ROW)
            # On the shortest chains that have them. A long one's noise would hide their cost.
            yield from (
                ProfilingRun(shape, shape.rows, math.ceil(n / shape.rows), n) for n in counts
            )
