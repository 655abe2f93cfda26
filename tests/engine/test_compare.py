import math
from dataclasses import replace

import numpy as np
import pytest

from specformer_jax import Sampling
from specformer_jax.engine import compare
from specformer_jax.engine.compare import first_difference
from specformer_jax.models.loader import TargetModel
from specformer_jax.protocol.request import Request
from tests.support.engines import ragged_prompts, tokens_of
from tests.support.reference import load_reference, processed_logits, states_and_logits

[PROMPT] = ragged_prompts([20])


def request(sampling):
    return Request(0, 0, PROMPT, sampling)


def test_equal_answers_have_no_difference_and_a_short_one_has_no_excuse(model):
    assert first_difference(model, request(Sampling()), [1, 2], (1, 2)) is None
    difference = first_difference(model, request(Sampling()), [1, 2], [1])
    assert (difference.position, difference.within_rounding) == (1, False)


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_the_margin_is_the_gap_that_transformers_finds(penalty, model, reference):
    sampling, text = Sampling(repetition_penalty=penalty), [*PROMPT, 65, 66]
    scores = processed_logits(states_and_logits(reference, [text])[1][0, -1], text, sampling)
    difference = first_difference(model, request(sampling), [65, 66, 66, 1], [65, 66, 200])
    assert difference.position == 2
    assert difference.margin == pytest.approx(abs(scores[66] - scores[200]), abs=1e-4)
    assert not difference.within_rounding


def test_the_tolerance_follows_the_dtype(model, tiny_model):
    models = model, TargetModel.open(str(tiny_model), "bfloat16")
    wide, narrow = (first_difference(m, request(Sampling()), [1], [2]).tolerance for m in models)
    assert wide < 1e-3
    assert 0.05 < narrow < 0.5


@pytest.fixture(scope="module")
def near_tie(tiny_model):
    """In bfloat16: a model, and two answers that part at a near-tie, by transformers' logits."""
    model, reference = TargetModel.open(str(tiny_model), "bfloat16"), load_reference(tiny_model)

    def ranked(answer):
        logits = np.asarray(states_and_logits(reference, [[*PROMPT, *answer]])[1][0, -1])
        order = np.argsort(-logits).tolist()
        return order, logits[order[0]] - logits[order[1]]

    start = []
    while not 0.05 < (found := ranked(start))[1] < 0.15:
        start.append(found[0][0])
    best, rival = ([*start, token] for token in found[0][:2])
    return model, best, rival, ranked(rival)[0]


def test_in_bfloat16_a_near_tie_does_not_excuse_a_later_fault(near_tie):
    model, best, rival, next_tokens = near_tie
    honest, faulty = (
        first_difference(model, request(Sampling()), best, [*rival, next_tokens[place]])
        for place in (0, 10)
    )
    assert (honest.position, honest.within_rounding) == (len(best) - 1, True)
    assert (faulty.position, faulty.within_rounding) == (len(best), False)


def test_with_the_cpu_kernels_even_a_near_tie_is_a_fault(near_tie):
    model, best, rival, _ = near_tie
    found = first_difference(model, request(Sampling()), best, rival, same_model=True)
    assert found.within_rounding == (model.compute.backend.attention.name != "CPU kernels")


@pytest.mark.parametrize("seed", range(4))
def test_when_sampling_the_margin_includes_the_engines_noise(seed, model, plain, monkeypatch):
    own = request(Sampling(max_new_tokens=3, temperature=2.0, seed=seed))
    [answer] = tokens_of(plain.complete([own]))
    # The engine's pick has the best noisy score, so any rival falls short of it by the margin.
    logits = compare.next_logits(model, [*PROMPT, *answer[:-1]])
    monkeypatch.setattr(compare, "next_logits", lambda *_: logits)
    for rival in set(range(32, 127)) - {answer[-1]}:
        logits[rival] += first_difference(model, own, answer, [*answer[:-1], rival]).margin
        assert first_difference(model, own, answer, [*answer[:-1], rival]).within_rounding


@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": 1},
        {"top_k": 5},
        {"top_p": 0.0},
        {"top_p": 0.6},
        {"top_p": 0.97},
        {"min_p": 0.2},
        {"top_k": 9, "top_p": 0.9, "min_p": 0.05},
    ],
)
def test_headroom_ends_where_the_filters_of_transformers_begin(filters):
    sampling = replace(Sampling(temperature=0.7), **filters)
    logits = np.random.default_rng(0).normal(size=20)
    for token in range(len(logits)):
        headroom = compare._headroom(logits, token, sampling)
        assert math.isfinite(headroom)
        for offset in (-1e-4, 1e-4):
            moved = logits + (np.arange(len(logits)) == token) * (offset - headroom)
            assert np.isfinite(processed_logits(moved, [0], sampling)[token]) == (offset > 0)
