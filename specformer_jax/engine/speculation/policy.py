"""What the engine asks of a speculation policy, and the policy of a fixed `k` or budget."""

import math
from typing import NamedTuple, Protocol

from specformer_jax.engine.cache_size import CacheSize
from specformer_jax.engine.model_runner import ModelRunner
from specformer_jax.engine.speculation.budget import PHASES, DraftBudget, StepShape
from specformer_jax.engine.state import StepOutput


class Plan(NamedTuple):
    shape: StepShape
    budget: DraftBudget
    single_step: bool = False


class Policy(Protocol):
    def shapes(self, size: CacheSize) -> list[StepShape]:
        """The programs to compile."""

    def prepare(self, runner: ModelRunner) -> None:
        """Called on each new cache, which is empty and may be written to."""

    def restart(self) -> None:
        """Drops what earlier steps left over. What was learnt of costs and drafts may stay."""

    def plan(self, running: int) -> Plan:
        """For so many rows in the fullest shard."""

    def learn(
        self, plan: Plan, running: int, context: float, output: StepOutput, seconds: float
    ) -> None:
        """`context` is the rows' mean length, and `seconds` are those of each step."""


class FixedPolicy:
    """Nothing here depends on timing. Without a budget, every row verifies `k` drafts."""

    def __init__(self, k: int, budget: float | None) -> None:
        self._k, self._budget = k, budget if budget and budget < k else None
        self._shapes: list[StepShape] = []
        self._phase = 0

    def shapes(self, size: CacheSize) -> list[StepShape]:
        budget = self._budget
        return [
            StepShape(rows, self._k, math.ceil(budget * rows) if budget else None)
            for rows in size.batch_sizes
        ]

    def prepare(self, runner: ModelRunner) -> None:
        self._shapes = self.shapes(runner.size)

    def restart(self) -> None:
        self._phase = 0

    def plan(self, running: int) -> Plan:
        shape = next(shape for shape in self._shapes if shape.rows >= running)
        return Plan(shape, DraftBudget.of(shape, per_row=self._budget or 0, phase=self._phase))

    def learn(
        self, plan: Plan, running: int, context: float, output: StepOutput, seconds: float
    ) -> None:
        self._phase = (self._phase + len(output.tokens)) % PHASES
