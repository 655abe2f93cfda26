import itertools

from specformer_jax.bench.timing import Spread, interleave, ratio, repeat


def test_trials_take_turns_at_each_workload_and_at_going_first():
    clock = itertools.count()
    trials = dict.fromkeys("ab", lambda work: (work, next(clock)))
    assert interleave(trials, "xyz", rounds=2) == {
        "a": [[("x", 0), ("y", 3), ("z", 4)], [("x", 7), ("y", 8), ("z", 11)]],
        "b": [[("x", 1), ("y", 2), ("z", 5)], [("x", 6), ("y", 9), ("z", 10)]],
    }


def test_trials_with_no_workload_give_one_result_a_round():
    trials = dict.fromkeys("ab", itertools.count().__next__)
    assert repeat(trials, rounds=2) == {"a": [0, 3], "b": [1, 2]}


def test_a_slow_round_cancels_in_a_ratio():
    assert ratio([20, 2, 30], [10, 1, 10]) == Spread(2, 2, 3)


def test_a_spread_formats_all_three_figures():
    assert f"{Spread.of([3, 1, 2.5]):.1f}" == "2.5 (1.0 to 3.0)"
