"""`auto` on simulated machines, whose steps cost what a formula says, with noise."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from specformer_jax.engine.kv_cache.pool_size import PoolSize
from specformer_jax.engine.speculation.auto_policy import AutoPolicy
from specformer_jax.engine.speculation.budget import StepShape, bin_weights
from specformer_jax.engine.speculation.step_costs import StepCosts, Work
from specformer_jax.engine.state import NO_TOKEN, Proposal, StepOutput
from specformer_jax.ops.cache import CacheShape

K, WIDTH = 4, 64
# The tokens at the roofline's ridge, and whether a pass skips its padding.
KERNELS, XLA_ON_A_CPU, ACCELERATOR = (36, True), (36, False), (256, False)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECFORMER_CACHE", str(tmp_path))


def honest(confidence):
    return confidence


class Machine:
    """A pass costs its weights or its tokens, if more. Chains cost little, and never stop."""

    context, seconds_a_position, seconds_a_turn = 100, 0, 0.01

    def __init__(self, idle_tokens, backend=KERNELS, k=K, depth=K, seed=0):
        (ridge, self.skips_padding), self.idle_tokens = backend, idle_tokens
        size = PoolSize(1, CacheShape(2, 1, 1), 32, WIDTH, 8, ridge, ridge)
        costs, self.rng = StepCosts(self.skips_padding), np.random.default_rng(seed)
        self.policy = AutoPolicy(size, k, depth, self.skips_padding, costs, "simulated")
        self.policy.prepare(WIDTH)

    def one_pass(self, tokens):
        return max(1, tokens / self.idle_tokens)

    def seconds(self, shape, running, turns, drafts):
        seconds = self.one_pass(running + drafts if self.skips_padding else shape.tokens)
        seconds += self.seconds_a_turn * turns * max(1, shape.rows / self.idle_tokens)
        return seconds + self.seconds_a_position * running * self.context

    def confidences(self, running, k):
        return self.rng.beta(1, 0.7, (running, k))

    def step(self, plan, running, truth):
        k, budget = plan.shape.k, plan.budget
        confidence = self.confidences(running, k)
        cumulative = np.cumprod(bin_weights(confidence) @ budget.calibration, axis=1)
        best = np.argsort(-cumulative, axis=None)[: len(budget.cost) - 1]
        count = (np.cumsum([0, *cumulative.flat[best]]) - budget.cost[: len(best) + 1]).argmax()
        verified = np.bincount(best[:count] // max(k, 1), minlength=running)
        picked = np.pad(self.rng.random((running, k)) < truth(confidence), [(0, 0), (0, 1)])
        accepted = np.minimum(picked.cumprod(axis=1).sum(axis=1), verified)
        kept = np.where(np.arange(k + 1) <= accepted[:, None], picked, NO_TOKEN)
        proposal = Proposal(verified[None], np.ones((1, running, k)), confidence[None], None)
        return StepOutput(kept[None], proposal, None, None), count

    def run(self, running, truth=honest, steps=400, slowdown=lambda step: 1):
        """`truth` gives the rate of acceptance for a confidence. The gain is over plain steps."""
        tokens, seconds, plans = 0, 0.0, []
        for number in range(steps):
            plans.append(plan := self.policy.plan(running))
            output, drafts = self.step(plan, running, truth)
            cost = self.seconds(plan.shape, running, plan.shape.k, drafts)
            # One step in twenty is disturbed.
            noise = self.rng.lognormal(0, 0.05) * (3 if self.rng.random() < 0.05 else 1)
            work = Work(plan.shape, running, self.context, False, drafts, plan.shape.k, steps=1)
            self.policy.observe(plan, work, output, 0.02 * cost * noise * slowdown(number))
            tokens, seconds = tokens + (output.tokens != NO_TOKEN).sum(), seconds + cost
        plain = self.seconds(StepShape(running), running, 0, 0)
        chosen = [plan.shape for plan in plans if not plan.is_probe]
        return SimpleNamespace(
            gain=tokens / seconds * plain / running, shapes=chosen, probes=steps - len(chosen)
        )

    def best_fixed_gain(self, running):
        tokens, shape = np.cumsum((1 / 1.7) ** np.arange(K + 1)), StepShape(running)
        seconds = np.array([self.seconds(shape, running, k, k * running) for k in range(K + 1)])
        return (tokens / seconds).max() * seconds[0]


class Experts(Machine):
    """A token goes to 8 of 32 experts, which hold most of the weights."""

    def one_pass(self, tokens):
        read = 0.25 + 3 * (1 - 0.75**tokens)
        return max(read, tokens / self.idle_tokens)


class DraftModel(Machine):
    seconds_a_turn = 0.2


@pytest.mark.parametrize("backend", [KERNELS, XLA_ON_A_CPU, ACCELERATOR])
@pytest.mark.parametrize("k", [1, 4, 8])
def test_64_rows_need_at_most_seven_decode_programs_and_each_batch_has_both_kinds(backend, k):
    shapes = Machine(8, backend, k, k).policy.shapes
    assert len(shapes) <= 7
    assert {shape.rows for shape in shapes if shape.k} == {1, 4, 16, 64}
    assert StepShape(64) in shapes


def test_where_padding_is_computed_a_head_has_a_program_without_room_for_long_copies():
    for backend, rooms in ((KERNELS, {11}), (XLA_ON_A_CPU, {4, 11})):
        shapes = Machine(8, backend, k=11).policy.shapes_for(1)
        assert {shape.drafts for shape in shapes if shape.k} == rooms


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kind", "idle_tokens", "running"),
    [
        (Machine, 16, 1),
        (Machine, 2, 1),
        (Machine, 16, 4),
        (Machine, 16, 8),
        (Experts, 8, 1),
        (Experts, 8, 4),
        (Experts, 8, 8),
    ],
)
def test_from_its_first_step_it_is_about_as_good_as_the_best_fixed_k(
    kind, idle_tokens, running, seed
):
    machine = kind(idle_tokens, seed=seed)
    assert machine.run(running, steps=600).gain > 0.93 * machine.best_fixed_gain(running)


def test_it_drafts_where_copies_are_rare_but_sure_and_each_draft_is_dear():
    class RareCopies(Experts):
        seconds_a_turn = 0.001

        def one_pass(self, tokens):
            return 0.5 + 0.5 * tokens

        def confidences(self, running, k):
            return np.full((running, k), 0.98 if self.rng.random() < 0.1 else 0.01)

    assert RareCopies(8).run(1, steps=800).gain > 1.07


@pytest.mark.parametrize("seed", range(3))
def test_a_hard_first_answer_does_not_end_drafting_for_good(seed):
    machine = Experts(8, seed=seed)
    machine.confidences = lambda running, k: np.full((running, k), 0.01)
    machine.run(1, steps=60)
    machine.confidences = lambda running, k: np.full((running, k), machine.rng.choice([0.3, 0.85]))
    assert machine.run(1, steps=300).gain > 1.15


def test_the_first_draft_costs_the_experts_that_it_adds():
    machine = Experts(8)
    machine.run(1), machine.run(8)
    alone, in_a_batch = (machine.policy._compare(n)[-1].plan.budget.cost[1] for n in (1, 8))
    assert alone > 0.4 > in_a_batch


@pytest.mark.parametrize(("running", "truth"), [(64, honest), (16, honest), (4, np.zeros_like)])
def test_where_no_draft_pays_it_costs_about_a_hundredth(running, truth):
    machine = Machine(8)
    assert machine.run(running, truth, steps=200).gain > 0.95
    assert machine.run(running, truth).gain > 0.985


@pytest.mark.parametrize("seed", range(3))
def test_a_machine_that_is_busy_at_times_neither_starts_nor_stops_drafts(seed, tmp_path):
    def slowdown(step):
        return 2.5 if step // 50 % 2 else 1

    assert Machine(8, seed=seed).run(16, slowdown=slowdown).gain > 0.96
    shutil.rmtree(tmp_path / "step-costs")  # The next is another machine.
    shapes = DraftModel(16, seed=seed).run(4, np.sqrt, slowdown=slowdown).shapes
    assert np.mean([shape.k > 0 for shape in shapes]) > 0.9


@pytest.mark.parametrize("paused", [1, 3, 40])
def test_a_process_that_is_paused_for_an_hour_drafts_as_well_as_ever(paused):
    machine = Machine(16)
    gain = machine.run(1, steps=200, slowdown=lambda step: 2e5 if step == paused else 1).gain
    assert gain > 0.9 * machine.best_fixed_gain(1)


def test_what_a_call_costs_is_not_held_against_plain_steps_that_only_run_as_probes():
    costs, call = StepCosts(spares_padding=True), 2.2e-3
    plain = Work(StepShape(8), 8, context=80, has_masks=False)
    drafting = plain._replace(shape=StepShape(8, K, 32), drafts=7, turns=1)
    for _ in range(5):
        for work, seconds, steps in [(plain, 7e-3, 1), (drafting, 13e-3, 1), (drafting, 13e-3, 32)]:
            costs.observe(work._replace(steps=steps), seconds + call / steps)
    assert costs.seconds(plain) / costs.seconds(drafting) == pytest.approx(7 / 13, rel=0.08)


def test_drafts_start_where_a_long_context_makes_them_pay():
    machine = Machine(8)
    machine.seconds_a_position = 2e-5
    assert machine.run(16).gain < 1.02
    machine.context = 8000
    assert machine.run(16).gain > 1.1


def test_it_stops_drafting_and_starts_again_as_the_text_changes():
    machine = DraftModel(16)
    for truth, drafts in [(np.sqrt, True), (np.zeros_like, False), (np.ones_like, True)]:
        latest = machine.run(4, truth, steps=900).shapes[-50:]
        assert (np.mean([shape.k > 0 for shape in latest]) > 0.5) == drafts


@pytest.mark.parametrize(("idle_tokens", "drafts"), [(190, 128), (400, 256)])
def test_with_static_shapes_it_takes_the_budget_that_fills_the_idle_arithmetic(idle_tokens, drafts):
    assert Machine(idle_tokens, ACCELERATOR).run(64, steps=60).shapes[-1].drafts == drafts


def test_a_later_start_needs_no_probes_unless_its_record_is_damaged(tmp_path):
    assert Machine(8).run(1, steps=10).probes > 4
    Machine(8).run(1)
    assert Machine(8).run(1, steps=10).probes <= 2
    [record] = tmp_path.glob("step-costs/*.json")
    record.write_text(re.sub(r"\[\[\[[^,]+,", "[[[NaN,", record.read_text()))
    assert Machine(8).run(1, steps=10).probes > 4
