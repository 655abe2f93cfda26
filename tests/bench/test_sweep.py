import pytest

from specformer_jax import Engine, Sampling
from specformer_jax.bench import candidate
from specformer_jax.bench.limits import Limits
from specformer_jax.bench.runs import time_run
from specformer_jax.bench.sweep import Sweep, split
from specformer_jax.engine.speculation.memory import Sharing
from tests.support.engines import ragged_prompts, tokens_of, watch_compiler


@pytest.fixture(scope="module")
def engine(tiny_model):
    return Engine.load(tiny_model, "lookup", k=2, batch_size=1)


@pytest.fixture(scope="module")
def requests(engine):
    return list(engine.requests(ragged_prompts((40, 9, 20)), Sampling(24)))


def test_a_timed_run_does_the_work_of_generate_afresh(engine, requests):
    engine.core.sharing = Sharing.NONE
    expected = list(engine.complete(requests))
    engine.core.sharing = Sharing.ALL
    tokens, steps = engine.stats.tokens, engine.stats.steps
    with watch_compiler() as events:
        run = time_run(engine, requests)
        again = time_run(engine, requests[-1:])
    assert [answer.tokens for answer in run.answers] == tokens_of(expected)
    assert (run.stats.tokens, run.stats.steps) == (tokens, steps)
    assert (events, again.stats.reused_prompt_tokens) == ([], 0)


def test_engines_hold_memory_in_turns_where_it_is_short(engine, requests, monkeypatch):
    candidates, holders, run = set(), [], candidate.Candidate.run

    def watched(self, requests):
        candidates.add(self)
        result = run(self, requests)
        holders.append(sum(each.has_memory for each in candidates))
        return result

    monkeypatch.setattr(candidate.Candidate, "run", watched)
    monkeypatch.setattr(candidate, "free_bytes", lambda mesh: -1)
    sweep = Sweep(engine.model, engine.tokenizer, [("x", engine.config)], {"a": requests[:1]})
    assert [result.k for result in sweep.time(1, 1, Limits(1, 1))] == [0, 2]
    assert (len(candidates), set(holders)) == (2, {1})


def test_prompts_whose_answer_loops_can_be_dropped(engine, requests, monkeypatch):
    looping = next(engine.complete(requests[1:2])).token_ids
    monkeypatch.setattr("specformer_jax.bench.metrics.loops", lambda tokens: tokens == looping)
    sweep = Sweep(engine.model, engine.tokenizer, [], {"a": requests[:2], "b": requests[2:]})
    assert sweep.without_loops(1).sets == {"a": requests[:1], "b": requests[2:]}


@pytest.mark.parametrize(
    ("count", "batch_size", "expected"),
    [(2, 1, [[0], [1]]), (3, 2, [[0, 1, 2, 0]]), (9, 2, [[0, 1, 2, 3], [4, 5, 6, 7, 8]])],
)
def test_turns_cover_every_prompt_and_fill_the_batch(count, batch_size, expected):
    assert split(list(range(count)), batch_size) == expected
