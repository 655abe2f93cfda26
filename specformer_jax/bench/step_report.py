"""The report of step costs on random weights, with the speedup that they would give."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Self

from specformer_jax.bench.limits import Limits, roofline_speedup
from specformer_jax.bench.plots import Point, plot_speedup
from specformer_jax.bench.report import JSON, MARKDOWN, SPEEDUP_PLOT, as_json, as_markdown
from specformer_jax.bench.step_timer import StepCost
from specformer_jax.bench.timing import Spread
from specformer_jax.models.loader import ModelSource


@dataclasses.dataclass(frozen=True)
class StepResult:
    batch_size: int
    k: int
    step_milliseconds: Spread
    theta: Spread
    modelled_tokens_per_step: float
    modelled_speedup: Spread
    modelled_roofline_speedup: float

    @classmethod
    def of(cls, cost: StepCost, acceptance: float, limits: Limits, model: ModelSource) -> Self:
        """`acceptance` is the chance that a draft is right, given that those before it are."""
        tokens = sum(acceptance**j for j in range(cost.k + 1))
        return cls(
            cost.batch,
            cost.k,
            Spread.of(seconds * 1e3 for seconds in cost.seconds),
            Spread.of(cost.over_plain),
            tokens,
            Spread.of(tokens / theta for theta in cost.over_plain),
            roofline_speedup(limits, model, cost.batch, cost.k, tokens),
        )

    def cells(self) -> dict[str, object]:
        row = {"Batch": self.batch_size, "k": self.k, "Step, ms": f"{self.step_milliseconds:.2f}"}
        if self.k:
            row["Theta"] = f"{self.theta:.2f}"
            row["Tokens a step (modelled)"] = f"{self.modelled_tokens_per_step:.2f}"
            row["Speedup (modelled)"] = f"{self.modelled_speedup:.2f}"
            row["Roofline (modelled)"] = f"{self.modelled_roofline_speedup:.2f}"
        return row


@dataclasses.dataclass(frozen=True)
class StepReport:
    title: str
    setup: Mapping[str, object]
    results: Sequence[StepResult]

    def files(self) -> dict[str, bytes]:
        points: dict[str, list[Point]] = defaultdict(list)
        for r in self.results:
            if r.k:
                point = Point(r.batch_size, r.modelled_speedup, r.modelled_roofline_speedup)
                points[f"k={r.k} (modelled)"].append(point)
        return {
            JSON: as_json(self.setup, self.results),
            MARKDOWN: self.markdown().encode(),
            SPEEDUP_PLOT: plot_speedup(self.title, points),
        }

    def markdown(self) -> str:
        rows = [result.cells() for result in self.results]
        return as_markdown(self.title, self.setup, {"Measured steps, and modelled speedups": rows})
