"""The choice of k on a simulated machine."""

from collections import Counter

import numpy as np
import pytest

from specformer_jax.engine.speculation_policy import DepthChooser, auto_depths

DEPTHS = (0, 1, 2, 4)


def simulate(chooser, draft_cost, acceptance, width=1, bursts=300):
    """A step costs `1 + draft_cost * k`. Returns the steps at each depth, and the speed."""
    rng, steps_at, tokens, seconds = np.random.default_rng(0), Counter(), 0, 0.0
    for _ in range(bursts):
        k, steps = chooser.choose(width, 4)
        kept = np.cumprod(rng.random((steps * width, k)) < acceptance, axis=1).sum(axis=1)
        cost = steps * (1 + draft_cost * k)
        # One timing in twenty is disturbed.
        measured = cost * rng.normal(1, 0.03) * (5 if rng.random() < 0.05 else 1)
        chooser.learn(width, k, steps, measured, Counter(kept.tolist()))
        steps_at[k] += steps
        tokens, seconds = tokens + (kept + 1).sum() / width, seconds + cost
    return steps_at, tokens / seconds


def best_speed(draft_cost, acceptance):
    return max(sum(acceptance**j for j in range(k + 1)) / (1 + draft_cost * k) for k in DEPTHS)


@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("draft_cost", [0.05, 0.3, 0.9])
@pytest.mark.parametrize("acceptance", [0.0, 0.5, 0.9])
def test_it_comes_near_the_best_fixed_depth(draft_cost, acceptance, width):
    _, speed = simulate(DepthChooser(DEPTHS), draft_cost, acceptance, width, bursts=1000)
    assert speed >= 0.95 * best_speed(draft_cost, acceptance)


@pytest.mark.parametrize("draft_cost", [0.3, 0.9])
def test_useless_drafts_cost_a_wide_batch_about_a_hundredth(draft_cost):
    assert simulate(DepthChooser(DEPTHS), draft_cost, 0.0, width=16, bursts=2000)[1] > 0.985


def test_a_depth_that_cannot_win_is_never_timed():
    steps_at, _ = simulate(DepthChooser(DEPTHS), 0.9, 0.5, width=64)
    assert steps_at[1] > 0 == steps_at[4]


def test_a_deep_chain_is_found_where_a_single_draft_loses():
    chooser = DepthChooser(DEPTHS)
    for _ in range(60):
        k, steps = chooser.choose(1, 4)
        chooser.learn(1, k, steps, steps * (2.5 if k else 1.0), Counter({k: steps}))
    assert 4 in [chooser.choose(1, 4)[0] for _ in range(2)]


def test_it_stops_drafting_and_starts_again_as_acceptance_changes():
    chooser = DepthChooser(DEPTHS)
    for acceptance, best in [(0.9, 4), (0.0, 0), (0.9, 4)]:
        steps_at, _ = simulate(chooser, 0.2, acceptance)
        assert steps_at.most_common(1)[0][0] == best


def test_a_machine_that_slows_down_makes_no_other_depth_look_cheaper():
    chooser = DepthChooser(DEPTHS)
    simulate(chooser, 0.1, 0.9)
    for _ in range(8):
        chooser.learn(1, 4, 1, 3 * 1.4, Counter([4]))
        assert chooser.choose(1, 9) in [(4, 9), (2, 1)]


@pytest.mark.parametrize(("draft_cost", "length"), [(0.1, 4), (0.9, 1)])
def test_only_a_close_call_gets_a_long_probe(draft_cost, length):
    chooser = DepthChooser((0, 1))
    simulate(chooser, draft_cost, 0.0, width=16)
    chooser.learn(16, 0, 200, 200.0, Counter())
    assert chooser.choose(16, 9) == (1, length)


def test_each_batch_width_has_its_own_costs():
    chooser = DepthChooser(DEPTHS)
    for width, draft_cost, best in [(1, 0.05, 4), (16, 2.0, 0), (1, 0.05, 4)]:
        steps_at, _ = simulate(chooser, draft_cost, 0.8, width, bursts=60)
        assert steps_at.most_common(1)[0][0] == best


def test_a_row_that_ends_at_a_switch_makes_no_depth_look_cheaper():
    chooser = DepthChooser((0, 1))
    simulate(chooser, 0.9, 0.5, width=16)
    for _ in range(8):
        chooser.learn(16, 0, 1, 1.0, Counter())
        chooser.learn(9, 1, 1, 1.9 * 9 / 16, Counter([0, 1]))
    assert chooser.choose(16, 9) in [(0, 9), (1, 1)]


def test_a_batch_that_fills_during_the_first_trials_makes_no_depth_look_dearer():
    chooser = DepthChooser((0, 1))
    for rows in [33, 43, 53, 63, 64, 64, 64, 64, 64, 64, 64]:
        k, _ = chooser.choose(rows, 1)
        chooser.learn(rows, k, 1, rows * (1 + 0.45 * k), Counter([k, 0] * rows))
        if rows < 64:
            assert k == 0
    assert chooser.choose(64, 9) == (1, 9)


def test_remembered_costs_are_used_at_once_and_corrected_when_stale(tmp_path):
    first = DepthChooser(DEPTHS, tmp_path / "costs.json")
    simulate(first, 2.0, 0.8)
    first.save()
    second = DepthChooser(DEPTHS, tmp_path / "costs.json")
    assert second.choose(1, 9) == (0, 9)
    simulate(second, 0.05, 0.8, bursts=400)
    assert simulate(second, 0.05, 0.8)[0].most_common(1)[0][0] == 4


@pytest.mark.parametrize("content", ["", "[1]", '{"1x0": 3}', '{"1x0": ["a"]}', '{"1x0": [0, -1]}'])
def test_a_damaged_record_is_measured_again(content, tmp_path):
    (tmp_path / "costs.json").write_text(content)
    assert DepthChooser(DEPTHS, tmp_path / "costs.json").choose(1, 9) == (0, 1)


def test_a_fixed_depth_is_kept_whatever_it_costs():
    assert set(simulate(DepthChooser([3]), 9.0, 0.0)[0]) == {3}


def test_auto_offers_zero_and_never_exceeds_the_heads_depth():
    assert [auto_depths(n) for n in (1, 3, 16)] == [(0, 1), (0, 1, 2, 3), (0, 1, 2, 4, 8)]
