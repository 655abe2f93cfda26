"""`--k auto`: the program and the costs that give the most tokens a second."""

import hashlib
import json
import math
import statistics
from collections import Counter
from typing import NamedTuple

import numpy as np

from specformer_jax.engine.kv_cache.pool_size import PoolSize
from specformer_jax.engine.schedule import Decode
from specformer_jax.engine.speculation.acceptance_estimator import AcceptanceEstimator
from specformer_jax.engine.speculation.budget import DraftBudget, Plan, StepShape
from specformer_jax.engine.speculation.policy import Policy, batch_sizes
from specformer_jax.engine.speculation.step_costs import Estimate, StepCosts, Work
from specformer_jax.engine.state import NO_TOKEN, StepOutput
from specformer_jax.files.cache import cache_dir, read_cached, write_cached

FORMAT_VERSION = 9
# Up to four batch sizes. Each further one adds a program.
MAX_PROGRAMS = 7
# Drafts must promise this much more than plain decoding, even if they cost a standard error more
# than they seem to. The best of many promises errs high.
MIN_GAIN = 1.01
# Up to so many rows are spared that error. Their probes tell so little that it would end drafting.
NARROW_BATCH = 2
# A stored rate may be this far off, as when other programs shared the machine then.
ERROR_OF_A_RECORD = 0.1
# This share of the time goes to probes: single steps with each program in turn. A probe takes
# drafts to cost less than they seem to, so that it learns of some that are not usually verified.
PROBE_SHARE, PROBE_DISCOUNT = 0.01, 0.75
# Mean numbers of drafts a step. The best may be under one, as where copies are rare but long.
FRACTIONS = np.array([0.06, 0.12, 0.25, 0.5])
# Probes come more often at a new batch size, as long as drafts may well gain this much.
GAIN_WORTH_EXPLORING = 1.15
# Its first calls are then single steps too, until its rows have taken so many. Those tell the most
# about costs where the number of drafts varies most, which is in a narrow batch.
SINGLE_STEPS = 24
# In the devices' time. The record is written early, for short runs, and then ever more rarely.
SECONDS_PER_PLAN, MAX_SECONDS_PER_RECORD = 0.1, 60.0


class Candidate(NamedTuple):
    # What it is chosen by, and what it gives if it costs a standard error less than it seems to.
    tokens_per_second: float
    tokens_per_second_at_best: float
    plan: Plan
    probe: Plan


class AutoPolicy(Policy):
    """The host chooses whether to draft, and the device which drafts are worth their cost.

    A second of a step is valued at the tokens that it gives on average. `setup` names all that the
    costs depend on, and they are kept under it between runs. Past the `depth`, drafts are copies.
    """

    def __init__(
        self, size: PoolSize, k: int, depth: int, skips_padding: bool, costs: StepCosts, setup: str
    ) -> None:
        super().__init__()
        self._size, self._k, self._depth, self._skips_padding = size, k, depth, skips_padding
        self._costs, self._acceptance = costs, AcceptanceEstimator(k)
        self._gains = self._acceptance.gains()
        # By batch size. The probes are counted by program too.
        self._candidates: dict[int, list[Candidate]] = {}
        self._counts: Counter[str] = Counter()
        # The latest call's. Those that follow are taken to be like it.
        self._latest = Work(StepShape(0), 1, context=0, has_masks=False)
        self._have_run: set[StepShape] = set()
        self._since_plan = self._since_record = self._since_probe = 0.0
        self._probe_seconds, self._unsteady_seconds = 0.0, 0.0
        self._record_interval = SECONDS_PER_PLAN
        key = hashlib.sha256(repr((FORMAT_VERSION, setup)).encode()).hexdigest()[:24]
        self._record = cache_dir("step-costs") / f"{key}.json"
        if stored := read_cached(self._record):
            estimate, counts = json.loads(stored)
            costs.estimate = Estimate(*map(np.array, estimate)).aged(ERROR_OF_A_RECORD)
            self._counts = Counter(counts)

    def shapes_for(self, width: int) -> list[StepShape]:
        """The most useful come first. A batch that has no program of its own takes a wider one."""
        k, sizes = self._k, batch_sizes(width)
        room = self._size.ridge_tokens * (2 if self._skips_padding else 1)

        def drafts_per_row(rows: int) -> int:
            return next((n for n in (k, 4, 2) if n <= k and rows * (n + 1) <= room), 1)

        shapes = [StepShape(width)]
        shapes += [StepShape(rows, k, rows * drafts_per_row(rows)) for rows in sizes]
        if not self._skips_padding:
            shapes.append(StepShape(width, k, width * min(2 * drafts_per_row(width), k)))
        shapes += map(StepShape, reversed(sizes))
        if not self._skips_padding:  # The room for long copies is paid for at every step.
            deep = (rows for rows in sizes if drafts_per_row(rows) > self._depth)
            shapes += [StepShape(rows, k, rows * self._depth) for rows in deep]
        return list(dict.fromkeys(shapes))[: max(MAX_PROGRAMS, len(sizes) + 3)]

    def prepare(self, width: int) -> list[StepShape]:
        if width != self._width:
            self._candidates.clear()
        return super().prepare(width)

    def plan(self, running: int) -> Plan:
        if running not in self._candidates:
            self._candidates[running] = self._compare(running)
        candidates, calls = self._candidates[running], self._counts[_name(running)]
        probes = {self._counts[_name(running, c.plan.shape)]: c.probe for c in candidates[::-1]}
        plain, *drafting = (candidate.tokens_per_second_at_best for candidate in candidates)
        is_promising = max(drafting) > GAIN_WORTH_EXPLORING * plain
        is_little_known = min(probes) < (math.log2(calls + 2) if is_promising else 1)
        if is_little_known or self._since_probe * PROBE_SHARE > self._probe_seconds:
            return probes[min(probes)]
        best = max(candidates, key=lambda candidate: candidate.tokens_per_second).plan
        return best._replace(is_single_step=is_promising and calls * running < SINGLE_STEPS)

    def learn(self, schedule: Decode, output: StepOutput, seconds: float | None) -> None:
        super().learn(schedule, output, seconds)
        context = statistics.fmean(each.blocks.computed for each in schedule.live.values())
        shape, shards = schedule.shape, self._size.shards

        def on_each_shard(x: np.ndarray) -> np.ndarray:
            return x.reshape(len(x), shards, shape.rows)

        work = Work(
            shape,
            running=on_each_shard(output.tokens[..., 0] != NO_TOKEN).sum(axis=2).max(axis=1),
            context=context,
            has_masks=schedule.needs_masks,
            drafts=on_each_shard(output.proposal.verified).sum(axis=2).max(axis=1),
            turns=output.proposal.turns.max(axis=1),
            steps=len(output.tokens),
        )
        self.observe(schedule.plan, work, output, seconds)

    def observe(self, plan: Plan, work: Work, output: StepOutput, seconds: float | None) -> None:
        """`seconds` are those of the whole call, if they are known."""
        if plan.shape.k:
            self._acceptance.learn(output)
        else:
            self._acceptance.age(len(output.tokens))
        # A program's first run is slow, and after plain steps a draft model has to catch up.
        is_steady = plan.shape in self._have_run and (self._latest.shape.k or not plan.shape.k)
        self._latest = work._replace(shape=plan.shape)
        self._have_run.add(plan.shape)
        elapsed = seconds or self.step_seconds * work.steps
        self._count_time(plan, elapsed, is_steady=bool(is_steady))
        if seconds and is_steady:
            if self._costs.observe(work, seconds / work.steps):
                self._counts.clear()
            running = int(np.max(work.running))
            self._counts[_name(running, plan.shape if plan.is_probe else None)] += 1
        if plan.is_single_step or self._since_plan > SECONDS_PER_PLAN:
            self._gains, self._since_plan = self._acceptance.gains(), 0.0
            self._candidates.clear()
        if self._since_record > self._record_interval and self._costs.estimate:
            estimate, self._since_record = [x.tolist() for x in self._costs.estimate], 0.0
            self._record_interval = min(1.5 * self._record_interval, MAX_SECONDS_PER_RECORD)
            write_cached(self._record, json.dumps([estimate, self._counts]).encode())

    def _count_time(self, plan: Plan, seconds: float, is_steady: bool) -> None:
        """A probe is repeated until it is steady. The next is due once that has been paid for."""
        self._since_plan += seconds
        self._since_record += seconds
        if not plan.is_probe:
            self._since_probe += seconds
        elif is_steady:
            self._probe_seconds, self._since_probe = self._unsteady_seconds + seconds, 0.0
        self._unsteady_seconds = seconds if plan.is_probe and not is_steady else 0.0

    def _compare(self, running: int) -> list[Candidate]:
        """Plain decoding, and the narrowest programs with drafts."""
        fitting = [shape for shape in self.shapes if shape.rows >= running]
        plain = min(shape for shape in fitting if not shape.k)
        rows = min(shape.rows for shape in fitting if shape.k)
        plan = Plan(plain, DraftBudget.of(plain))
        work = Work(plain, running, self._latest.context, self._latest.has_masks)
        speed = running / float(self._costs.seconds(work))
        probe = plan._replace(is_single_step=True, is_probe=True)
        drafting = [self._drafting(s, work) for s in fitting if s.k and s.rows == rows]
        return [Candidate(speed * MIN_GAIN, speed, plan, probe), *drafting]

    def _drafting(self, shape: StepShape, plain: Work) -> Candidate:
        """With the best length of chain and the best number of drafts."""
        running, drafts = plain.running, np.arange((shape.drafts or 0) + 1)
        work = plain._replace(shape=shape, drafts=drafts, turns=1)
        shortest = self._costs.seconds(work)
        verifying = shortest - shortest[0]
        turn = float(self._costs.seconds(work._replace(drafts=0, turns=2))) - shortest[0]
        means = np.concatenate([FRACTIONS, drafts[1:]])
        best, shortest = [], np.interp(means, drafts, shortest)
        for chain, (drafts_per_row, gained) in enumerate(self._gains):
            tokens = running * (1 + np.interp(means / running, drafts_per_row, gained, left=0))
            turns = min(chain + 1, self._depth)
            seconds = shortest + turn * (turns - 1)
            count = (tokens / seconds).argmax()
            best.append((tokens[count] / seconds[count], seconds[count], means[count], turns))
        speed, seconds, mean, turns = max(best)
        error = self._costs.standard_error(work._replace(drafts=mean, turns=turns), plain)

        def plan(tokens_per_second: float, chain: int) -> Plan:
            costs = {"cost": tokens_per_second * verifying, "chain_cost": tokens_per_second * turn}
            calibration = self._acceptance.calibration
            return Plan(shape, DraftBudget.of(shape, chain=chain, calibration=calibration, **costs))

        probe = plan(PROBE_DISCOUNT * speed, turns + 1)
        probe = probe._replace(is_single_step=True, is_probe=True)
        doubt = 1 + error / seconds
        # Plain steps say nothing about drafts, so a short stretch of hard text must not end them.
        hope = 1 + self._acceptance.sampling_error
        caution = doubt if running > NARROW_BATCH else 1
        return Candidate(speed * hope / caution, speed * doubt, plan(speed, shape.k), probe)


def _name(running: int, probed: StepShape | None = None) -> str:
    """Batch sizes count as one up to the next power of two."""
    return repr(((running - 1).bit_length(), probed))
