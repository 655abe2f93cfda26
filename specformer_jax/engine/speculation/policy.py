"""What the scheduler asks of a speculation policy, and the policy of a fixed `k` or budget."""

import math
from abc import ABC, abstractmethod

from specformer_jax.engine.model_runner import ModelRunner
from specformer_jax.engine.schedule import Decode
from specformer_jax.engine.speculation.budget import PHASES, DraftBudget, Plan, StepShape
from specformer_jax.engine.state import DecodeOutput

BATCH_STEP = 4


def batch_sizes(width: int) -> list[int]:
    """Those that a draining queue steps down through, smallest first."""
    powers = (BATCH_STEP**i for i in range(width.bit_length()))
    return [*(rows for rows in powers if rows < width), width]


def fixed_shape(rows: int, k: int, budget: float | None) -> StepShape:
    return StepShape(rows, k, math.ceil(budget * rows) if budget else None)


class Policy(ABC):
    """Sequences are counted for the fullest part of the data axis."""

    def __init__(self, runner: ModelRunner) -> None:
        self.shapes: list[StepShape] = []
        # Of the latest call.
        self.step_seconds, self.latest_k = math.inf, 0
        self._runner, self._width = runner, 0

    @abstractmethod
    def shapes_for(self, width: int) -> list[StepShape]:
        """The programs that batches of up to so many sequences need."""

    @abstractmethod
    def plan(self, running: int) -> Plan: ...

    @abstractmethod
    def restart(self) -> None:
        """Drops what earlier steps left over. What was learnt of costs and drafts may stay."""

    def prepare(self, width: int) -> None:
        """Compiles all its programs at once, so that no pattern of acceptance waits later."""
        if width != self._width:
            shapes = self.shapes_for(width)
            self._runner.compile_decode(shapes)
            self.shapes, self._width = shapes, width

    def learn(self, schedule: Decode, output: DecodeOutput) -> None:
        self.step_seconds, self.latest_k = output.seconds, int(output.steps.verified[-1].max())

    @property
    def two_call_shapes(self) -> list[StepShape]:
        """With logits processors, a plain step takes a drafting shape, which saves programs."""
        return [shape for shape in self.shapes if shape.k] or self.shapes

    def two_call_shape(self, running: int) -> StepShape:
        return min(shape for shape in self.two_call_shapes if shape.rows >= running)


class FixedPolicy(Policy):
    """Nothing here depends on timing. Without a budget, every sequence verifies `k` drafts."""

    def __init__(self, runner: ModelRunner, k: int, budget: float | None) -> None:
        super().__init__(runner)
        self._k, self._budget = k, budget if budget and budget < k else None
        self._phase = 0

    def shapes_for(self, width: int) -> list[StepShape]:
        return [fixed_shape(rows, self._k, self._budget) for rows in batch_sizes(width)]

    def plan(self, running: int) -> Plan:
        shape = next(shape for shape in self.shapes if shape.rows >= running)
        return Plan(shape, DraftBudget.of(shape, per_row=self._budget or 0, phase=self._phase))

    def restart(self) -> None:
        self._phase = 0

    def learn(self, schedule: Decode, output: DecodeOutput) -> None:
        super().learn(schedule, output)
        self._phase = (self._phase + len(output.steps.tokens)) % PHASES
