"""`--k auto`: the program and the costs that give the most tokens a second."""

import hashlib
import statistics
from collections import Counter
from functools import partial

import numpy as np

from specformer_jax.engine.model_runner import ModelRunner
from specformer_jax.engine.schedule import Decode
from specformer_jax.engine.speculation.acceptance_estimator import AcceptanceEstimator
from specformer_jax.engine.speculation.budget import DraftBudget, Plan, StepShape
from specformer_jax.engine.speculation.policy import Policy, batch_sizes
from specformer_jax.engine.speculation.step_costs import FORMAT_VERSION, StepCosts
from specformer_jax.engine.state import DecodeOutput, StepOutput
from specformer_jax.files.cache import cache_dir

# Up to four batch sizes. Each further one adds a program.
MOST_PROGRAMS = 7
# A batch must promise this much more than plain decoding, since the promise is of the best case.
# One row need not: its promise errs low, and a draft model that has stopped is dear to probe.
LEAST_GAIN = 1.08
# While drafts do not pay, this share of the time goes to steps that would show if they do again.
PROBE_SHARE = 0.003
# Plans are made anew after so many more chains.
CHAINS_A_PLAN = 24


class AutoPolicy(Policy):
    """The host chooses whether to draft, and the device which drafts are worth their cost.

    A second of a step is valued at the tokens that it gives on average. `setup` names all that
    the costs depend on, beside the programs' shapes. Past the drafter's `depth`, drafts are free.
    """

    def __init__(
        self, runner: ModelRunner, k: int, skips_padding: bool, setup: str, depth: int
    ) -> None:
        super().__init__(runner)
        self._k, self._depth, self._skips_padding, self._setup = k, depth, skips_padding, setup
        self._acceptance = AcceptanceEstimator(k)
        self._gains = self._acceptance.gains()
        # For a count of rows: the plain plan, the best that drafts, and its gain over the former.
        self._plans: dict[int, tuple[Plan, Plan, float]] = {}
        self._new_chains, self._probe_seconds = 0, 0.0
        self._costs: StepCosts

    def shapes_for(self, width: int) -> list[StepShape]:
        """The most useful come first. A batch that has no program of its own takes a wider one."""
        k, sizes = self._k, batch_sizes(width)
        room = self._runner.size.prefill_chunk * (2 if self._skips_padding else 1)

        def drafts_a_row(rows: int) -> int:
            return next((n for n in (k, 4, 2) if n <= k and rows * (n + 1) <= room), 1)

        shapes = [StepShape(width)]
        shapes += [StepShape(rows, k, rows * drafts_a_row(rows)) for rows in sizes]
        if not self._skips_padding:
            shapes.append(StepShape(width, k, width * min(2 * drafts_a_row(width), k)))
        shapes += map(StepShape, reversed(sizes))
        if not self._skips_padding:  # The room for long copies is paid for at every step.
            deep = (rows for rows in sizes if drafts_a_row(rows) > self._depth)
            shapes += [StepShape(rows, k, rows * self._depth) for rows in deep]
        return list(dict.fromkeys(shapes))[: max(MOST_PROGRAMS, len(sizes) + 3)]

    def prepare(self, width: int) -> None:
        if width == self._width:
            return
        runner, shapes = self._runner, self.shapes_for(width)
        key = repr((FORMAT_VERSION, self._setup, runner.size.capacity, shapes)).encode()
        record = cache_dir("step-costs") / f"{hashlib.sha256(key).hexdigest()[:24]}.json"
        runner.compile_decode(shapes)
        with runner.compiling():
            self._costs = StepCosts.measure(
                runner, shapes, self._skips_padding, self._depth, record
            )
        self._plans.clear()
        super().prepare(width)

    def restart(self) -> None:
        self._probe_seconds = 0.0

    def plan(self, running: int) -> Plan:
        if running not in self._plans:
            self._plans[running] = self._compare(running)
        plain, drafting, gain = self._plans[running]
        if gain > (LEAST_GAIN if running > 1 else 1):
            return drafting
        loss = self._costs.step(drafting.shape, running, 1) - self._costs.step(plain.shape, running)
        return drafting._replace(single_step=True) if self._probe_seconds > loss else plain

    def learn(self, schedule: Decode, output: DecodeOutput) -> None:
        super().learn(schedule, output)
        live = schedule.live.values()
        running = max(Counter(each.shard for each in live).values())
        context = statistics.fmean(each.blocks.computed for each in live)
        self.observe(schedule.plan, running, context, output.steps, output.seconds)

    def observe(
        self, plan: Plan, running: int, context: float, output: StepOutput, seconds: float
    ) -> None:
        """`context` is the sequences' mean length, and `seconds` are those of each step."""
        steps = len(output.tokens)
        if not plan.single_step:
            self._costs.observe(plan.shape, running, context, output, seconds)
        if not plan.shape.k:
            self._probe_seconds += PROBE_SHARE * steps * seconds
            return
        if plan.single_step:
            # At its real cost, since a draft model first has to catch up with the text.
            plain = self._costs.step(self._plans[running][0].shape, running)
            self._probe_seconds = min(self._probe_seconds + plain - seconds, 0)
        self._acceptance.learn(output)
        self._new_chains += steps * running
        if plan.single_step or self._new_chains >= CHAINS_A_PLAN:
            self._gains, self._new_chains = self._acceptance.gains(), 0
            self._plans.clear()

    def _compare(self, running: int) -> tuple[Plan, Plan, float]:
        fitting = [shape for shape in self.shapes if shape.rows >= running]
        plain = min(shape for shape in fitting if not shape.k)
        rows = min(shape.rows for shape in fitting if shape.k)
        speeds = {s: self._speed(s, running) for s in fitting if s.k and s.rows == rows}
        shape = max(speeds, key=speeds.__getitem__)
        budget = DraftBudget.of(
            shape,
            cost=speeds[shape]
            * self._costs.verifying(shape, running, np.arange((shape.drafts or 0) + 1)),
            chain_cost=speeds[shape] * self._costs.longer_chains(shape),
            calibration=self._acceptance.calibration,
        )
        plain_seconds = self._costs.step(plain, running) + self._costs.context_cost(running)
        gain = speeds[shape] * plain_seconds / running
        return Plan(plain, DraftBudget.of(plain)), Plan(shape, budget), gain

    def _speed(self, shape: StepShape, running: int) -> float:
        """Tokens a second, with the best length of chain and the best number of drafts."""
        step, best = partial(self._costs.step, shape, running), 0.0
        for chain, (drafts, gained) in enumerate(self._gains, 1):
            fits = drafts * running <= shape.drafts
            seconds = step(chain) + self._costs.verifying(shape, running, drafts[fits] * running)
            seconds += self._costs.context_cost(running)
            best = max(best, (running * (1 + gained[fits]) / seconds).max())
        return best
