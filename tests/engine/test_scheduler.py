"""Refill, step-down and shared prefixes."""

from dataclasses import replace

import numpy as np
import pytest

from specformer_jax import Sampling
from specformer_jax.engine.model_runner import Runner
from tests.support.engines import DRAFTERS, ragged_prompts, tokens_of

# Hot enough for a random head to be right at times, so that `steps` depends on its state.
HOT = Sampling(max_new_tokens=50, temperature=4.0)


@pytest.fixture
def calls(monkeypatch):
    """The rows of each call to the device, by the program's name."""
    seen = {"prefill": [], "burst": []}

    def spy_on(name):
        real = getattr(Runner, name)

        def spy(runner, rows, *rest):
            seen[name].append(rows)
            return real(runner, rows, *rest)

        monkeypatch.setattr(Runner, name, spy)

    for name in seen:
        spy_on(name)
    return seen


def each_alone(engine, requests):
    completions = []
    for request in requests:
        engine.scheduler.forget_prefixes()
        completions += engine.complete([request])
    engine.scheduler.forget_prefixes()
    return completions


def test_slots_are_refilled_at_once_and_the_batch_steps_down(lookup, calls):
    caps = np.random.default_rng(0).permutation(np.arange(2, 82, 2)).tolist()
    prompts = ragged_prompts([5] * len(caps))
    records = [{"input_ids": p, "max_new_tokens": c} for p, c in zip(prompts, caps, strict=True)]
    requests = list(lookup.requests(records, Sampling()))
    jobs, scheduler = [lookup.submit(request) for request in requests], lookup.scheduler
    while scheduler.queue:
        scheduler.tick()
    assert {int(rows.live.sum()) for rows in calls["burst"]} == {8}
    while scheduler.busy:
        scheduler.tick()

    shapes = [(len(rows.live), rows.live.sum()) for rows in calls["burst"]]
    assert {width for width, _ in shapes} == {8, 4, 1}
    assert all(width == min(w for w in (1, 4, 8) if w >= live) for width, live in shapes)
    assert [job.tokens for job in jobs] == tokens_of(each_alone(lookup, requests))


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_shared_prefix_is_computed_once_and_changes_nothing(drafter, wide_engine, calls):
    engine, (prefix,) = wide_engine(drafter), ragged_prompts([90])
    tails = [[200 + i] * (1 + i % 3) for i in range(10)]
    requests = list(engine.requests([prefix + tail for tail in [*tails, [], []]], HOT))
    expected = each_alone(engine, requests)
    calls["prefill"].clear()

    assert list(engine.complete(requests)) == expected
    assert engine.stats.reused_prompt_tokens == 11 * (len(prefix) - 1)
    assert len(calls["prefill"]) == -(-91 // engine.model.compute.backend.prompt_chunk) + 11


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_follow_up_reuses_the_answer_even_one_cut_by_a_stop_string(drafter, wide_engine):
    engine, prompts = wide_engine(drafter), ragged_prompts([40] * 4)
    answers = tokens_of(engine.generate(prompts, replace(HOT, stop=("D", "7"))))
    follow_ups = [[*ids, *answer, 33] for ids, answer in zip(prompts, answers, strict=True)]
    requests = list(engine.requests(follow_ups, HOT))
    completions = list(engine.complete(requests))
    assert engine.stats.reused_prompt_tokens > 4 * 40
    assert completions == each_alone(engine, requests)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_rows_that_run_while_prompts_enter_draft_as_if_alone(drafter, wide_engine, monkeypatch):
    monkeypatch.setattr("specformer_jax.engine.scheduler.CHUNKS_A_TICK", 1)
    engine = wide_engine(drafter)
    requests = list(engine.requests(ragged_prompts([3, 110, 40, 1, 100, 75] * 3), HOT))
    assert each_alone(engine, requests) == list(engine.complete(requests))


def test_a_cancelled_job_frees_its_slot_and_leaves_the_others_alone(lookup):
    requests = list(lookup.requests(ragged_prompts([9] * 11), HOT))
    expected, scheduler = tokens_of(lookup.complete(requests)), lookup.scheduler
    running, *others, waiting = [lookup.submit(request) for request in requests]
    scheduler.tick()
    scheduler.cancel(running)
    scheduler.cancel(waiting)
    while scheduler.busy:
        scheduler.tick()
    assert [job.tokens for job in others] == expected[1:-1]
    assert running.finish_reason is None
    assert not waiting.tokens


def test_an_engine_works_again_after_an_interruption(plain, monkeypatch):
    prompts, real = ragged_prompts(), Runner.burst
    expected = plain.generate(prompts)

    def interrupted(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "burst", interrupted)
        plain.generate(prompts)
    assert plain.generate(prompts) == expected
