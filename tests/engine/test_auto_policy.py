"""`auto` on a simulated machine, whose steps cost what a formula says."""

import contextlib
import re
from types import SimpleNamespace

import numpy as np
import pytest

from specformer_jax.engine.kv_cache.pool_size import PoolSize
from specformer_jax.engine.speculation.auto_policy import AutoPolicy
from specformer_jax.engine.speculation.budget import StepShape, bin_weights
from specformer_jax.engine.state import NO_TOKEN, DecodeOutput, StepOutput
from specformer_jax.ops.cache import CacheShape

K, WIDTH = 4, 64
# A prefill chunk, and whether a pass skips its padding.
KERNELS, XLA_ON_A_CPU, ACCELERATOR = (36, True), (36, False), (256, False)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECFORMER_CACHE", str(tmp_path))


class Machine:
    """A pass costs its weights or its tokens, if more. Chains cost little, and never stop."""

    context, position_cost, seconds_a_draft = 4, 0, 0.01
    compiling = contextlib.nullcontext

    def __init__(self, idle_tokens, backend, k=K):
        (chunk, self.skips_padding), self.idle_tokens, self.timed = backend, idle_tokens, 0
        self.size = PoolSize(1, CacheShape(2, 1, 1), 32, WIDTH, max_length=8, prefill_chunk=chunk)
        self.policy = AutoPolicy(self, k, self.skips_padding, "simulated", depth=k)
        self.policy.prepare(WIDTH)

    def compile_decode(self, shapes):
        self.compiled = shapes

    def seconds(self, shape, running, chain, drafts):
        tokens = running + drafts if self.skips_padding else shape.tokens
        one_pass = max(1, tokens / self.idle_tokens)
        return one_pass + self.seconds_a_draft * chain * max(1, shape.rows / self.idle_tokens)

    def multi_step(self, shape, batch, budget, most_steps):
        self.timed += 1
        running = batch.live.sum()
        seconds = self.seconds(shape, running, budget.chain, round(budget.per_row * running))
        return DecodeOutput(None, seconds + self.attention(running, batch.length[0]))

    def attention(self, running, context):
        return self.position_cost * running * (context - 4)

    def run(self, running, truth, steps=400, slowdown=1):
        """`truth` gives the rate of acceptance for a confidence. Returns the gain over plain."""
        rng, tokens, seconds, shapes = np.random.default_rng(0), 0, 0.0, []
        attention = self.attention(running, self.context)
        for _ in range(steps):
            plan = self.policy.plan(running)
            k, budget = plan.shape.k, plan.budget
            confidence = rng.beta(1, 0.7, (running, k))
            cumulative_acceptance = np.cumprod(bin_weights(confidence) @ budget.calibration, axis=1)
            best = np.argsort(-cumulative_acceptance, axis=None)[: len(budget.cost) - 1]
            count = (
                np.cumsum([0, *cumulative_acceptance.flat[best]]) - budget.cost[: len(best) + 1]
            ).argmax()
            verified = np.bincount(best[:count] // max(k, 1), minlength=running)
            picked = np.pad(rng.random((running, k)) < truth(confidence), [(0, 0), (0, 1)])
            accepted = np.minimum(picked.cumprod(axis=1).sum(axis=1), verified)
            kept = np.where(np.arange(k + 1) <= accepted[:, None], picked, NO_TOKEN)
            output = StepOutput(
                kept[None], verified[None], np.ones((1, running, k)), confidence[None]
            )
            cost = self.seconds(plan.shape, running, k, count) + attention
            self.policy.observe(plan, running, self.context, output, cost * slowdown)
            tokens, seconds = tokens + (accepted + 1).sum(), seconds + cost
            shapes.append(plan.shape)
        plain = self.seconds(StepShape(running), running, 0, 0) + attention
        return SimpleNamespace(gain=tokens / seconds * plain / running, shapes=shapes)


def honest(confidence):
    return confidence


@pytest.mark.parametrize("backend", [KERNELS, XLA_ON_A_CPU, ACCELERATOR])
@pytest.mark.parametrize("k", [1, 4, 8])
def test_64_rows_need_at_most_seven_decode_programs_and_each_batch_has_both_kinds(backend, k):
    shapes = Machine(8, backend, k).compiled
    assert len(shapes) <= 7
    assert {shape.rows for shape in shapes if shape.k} == {1, 4, 16, 64}
    assert StepShape(64) in shapes


def test_where_padding_is_computed_a_head_has_a_program_without_room_for_long_copies():
    for backend, rooms in ((KERNELS, {11}), (XLA_ON_A_CPU, {4, 11})):
        machine = Machine(8, backend)
        shapes = AutoPolicy(machine, 11, machine.skips_padding, "", depth=4).shapes_for(1)
        assert {shape.drafts for shape in shapes if shape.k} == rooms


@pytest.mark.parametrize("running", [1, 4, 8])
def test_it_beats_every_fixed_k_where_arithmetic_is_idle(running):
    machine = Machine(16, KERNELS)
    tokens = np.cumsum((1 / 1.7) ** np.arange(K + 1))
    shape = StepShape(running if running < 8 else 16)
    fixed = [tokens[k] / machine.seconds(shape, running, k, k * running) for k in range(K + 1)]
    assert machine.run(running, honest).gain > max(fixed) * (0.97 if running == 1 else 1.01)


@pytest.mark.parametrize(("running", "truth"), [(64, honest), (16, honest), (4, np.zeros_like)])
def test_where_no_draft_pays_it_costs_under_a_hundredth(running, truth):
    machine = Machine(8, KERNELS)
    machine.run(running, truth, steps=200)
    assert machine.run(running, truth).gain > 0.99


def test_a_machine_that_is_busier_than_in_the_trials_starts_no_drafts():
    assert Machine(8, KERNELS).run(16, honest, slowdown=2).gain > 0.99


class DraftModel(Machine):
    seconds_a_draft = 0.25


def test_steps_that_are_cheaper_than_their_trials_stop_no_drafts():
    shapes = DraftModel(16, KERNELS).run(1, honest, slowdown=0.3).shapes
    assert all(shape.k for shape in shapes)


def test_plain_steps_that_are_cheaper_than_their_trials_make_drafts_dearer():
    machine = Machine(8, KERNELS)
    machine.run(4, np.zeros_like, steps=700)
    assert machine.policy._costs.context_cost(4) == 0
    machine.run(4, np.zeros_like, steps=20, slowdown=0.8)
    assert machine.policy._costs.context_cost(4) == pytest.approx(-0.2)


def test_one_row_drafts_for_a_gain_too_small_for_a_batch():
    class Dear(Machine):
        seconds_a_draft = 0.52

    policy = Dear(16, KERNELS).policy
    assert policy.plan(1).shape.k
    assert not policy.plan(4).shape.k


def test_noise_in_the_time_of_a_long_chain_is_not_charged_to_the_first_draft():
    class Lucky(DraftModel):
        def multi_step(self, shape, batch, budget, most_steps):
            seconds = super().multi_step(shape, batch, budget, most_steps).seconds
            return DecodeOutput(None, seconds - 0.1 * (budget.chain == K and not budget.per_row))

    assert Lucky(16, KERNELS).policy.plan(1).budget.cost[1] == pytest.approx(0, abs=1e-6)


def test_drafts_start_where_a_long_context_makes_them_pay():
    class Attending(Machine):
        position_cost = 0.05

    machine = Attending(8, KERNELS)
    assert not machine.run(16, honest, steps=20).shapes[-1].k
    machine.context = 7
    assert machine.run(16, honest).gain > 1.1


def test_it_stops_drafting_and_starts_again_as_the_text_changes():
    machine = Machine(16, KERNELS)
    for truth, drafts in [(honest, True), (np.zeros_like, False), (np.ones_like, True)]:
        latest = machine.run(4, truth, steps=700).shapes[-50:]
        assert (np.mean([shape.k > 0 for shape in latest]) > 0.5) == drafts


@pytest.mark.parametrize(("idle_tokens", "drafts"), [(190, 128), (400, 256)])
def test_with_static_shapes_it_takes_the_budget_that_fills_the_idle_arithmetic(idle_tokens, drafts):
    assert Machine(idle_tokens, ACCELERATOR).run(64, honest, 20).shapes[-1].drafts == drafts


def test_a_disturbed_trial_does_not_raise_the_cost_of_drafts():
    class Disturbed(Machine):
        def multi_step(self, shape, batch, budget, most_steps):
            seconds = super().multi_step(shape, batch, budget, most_steps).seconds
            return DecodeOutput(None, seconds + (shape.rows == 1 and budget.per_row == 2))

    assert not Disturbed(16, KERNELS).policy.plan(1).budget.cost.any()


def test_costs_are_measured_over_the_first_starts_and_then_remembered():
    assert [Machine(8, ACCELERATOR).timed > 0 for _ in range(4)] == [True, True, True, False]


@pytest.mark.parametrize("damage", ["Infinity", "NaN", "0", "-1", '"a"', "[", "1, 1"])
def test_damaged_costs_are_measured_again(damage, tmp_path):
    for _ in range(3):
        expected = Machine(8, ACCELERATOR).policy.plan(4).budget.chain_cost
    [record] = tmp_path.glob("step-costs/*.json")
    record.write_text(re.sub(r"\[[\d.]+,", f"[{damage},", record.read_text()))
    machine = Machine(8, ACCELERATOR)
    assert machine.timed
    assert machine.policy.plan(4).budget.chain_cost == pytest.approx(expected)
