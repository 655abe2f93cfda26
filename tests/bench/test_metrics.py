import pytest

from specformer_jax.bench import metrics
from specformer_jax.bench.metrics import Gain, SetMetrics
from specformer_jax.bench.runs import Answer, Run
from specformer_jax.bench.timing import Spread
from specformer_jax.engine.stats import Stats

VARIED, LOOPING = list(range(41)), [7] * 41


def run(tokens, steps, decode_seconds):
    """One answer, whose prompt took a second."""
    stats = Stats(tokens=len(tokens) - 1, steps=steps, decode_seconds=decode_seconds)
    return Run(stats, [Answer(tokens, steps, 1, 1 + decode_seconds)], 1 + decode_seconds)


PLAIN = [[run(VARIED, 40, 4), run(LOOPING, 40, 4)]]
DRAFTING = [[run(VARIED, 20, 3), run(LOOPING, 5, 1)]]


@pytest.mark.parametrize(("repeats", "expected"), [(0, False), (2, False), (3, True)])
def test_an_answer_loops_under_80_percent_distinct_grams(repeats, expected):
    # Ten grams, of which `repeats` equal the one before.
    assert metrics.loops([0] * (8 + repeats) + list(range(1, 10 - repeats))) is expected


def test_an_answer_shorter_than_a_gram_does_not_loop():
    assert not metrics.loops([7] * 7)


def test_theta_is_kappa_over_the_speedup():
    timing = metrics.timing(DRAFTING, PLAIN, 0, 0, {})
    assert timing.tokens_per_second.median == 20
    assert timing.speedup.median == 2
    assert timing.theta.median == pytest.approx(80 / 25 / 2)
    assert timing.end_to_end_speedup.median == pytest.approx(10 / 6)
    assert (timing.first_token_seconds.median, timing.answer_seconds.median) == (1, 3)


def test_looping_answers_are_counted_apart():
    both = metrics.set_metrics([0, 1], DRAFTING, PLAIN)
    assert both.all == Gain(2, 80 / 25, Spread(2, 2, 2))
    assert (both.without_loops.answers, both.without_loops.tokens_per_step) == (1, 2)
    assert both.without_loops.speedup.median == pytest.approx(4 / 3)


def test_sets_weigh_the_same_and_an_empty_one_is_left_out():
    large, small, empty = Gain(90, 2.0, None), Gain(10, 4.0, None), Gain(0, None, None)
    mean = metrics.mean_of_sets([SetMetrics(large, large), SetMetrics(small, empty)])
    assert mean == SetMetrics(Gain(100, 3.0, None), large)
