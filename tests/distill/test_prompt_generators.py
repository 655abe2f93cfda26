import pytest

from specformer_jax.data.tokenizer import Tokenizer
from specformer_jax.distill.loops import LoopFinder
from specformer_jax.distill.prompt_generators import run_generators
from specformer_jax.engine import scheduler
from specformer_jax.engine.engine import Engine
from specformer_jax.engine.model_runner import Runner
from specformer_jax.sampling.params import Sampling
from tests.support.corpora import open_model

# A penalty far below one rewards repeats, so the model loops.
LOOPING = Sampling(max_new_tokens=200, repetition_penalty=1e-3)


@pytest.fixture(scope="module")
def engine(tiny_model):
    return Engine(open_model(str(tiny_model)), Tokenizer.load(tiny_model), "none", 0, 4, 256)


def write(engine, prompt, sampling):
    return (yield engine.request(prompt, sampling, False, 0))


def test_a_loop_is_cut_and_its_row_stopped(engine):
    [whole] = engine.generate([[65]], LOOPING)
    loops = LoopFinder()
    loops.update(whole.token_ids)
    assert loops.start < 100 < len(whole.token_ids)
    before = engine.stats.tokens
    [(_, cut)] = run_generators(engine, [write(engine, [65], LOOPING)])
    assert cut == whole.token_ids[: loops.start]
    assert engine.stats.tokens - before < 150


def test_the_rows_of_every_step_are_free_of_timing(engine, monkeypatch):
    burst = Runner.burst

    def steps_taken(burst_seconds):
        steps = []

        def record(runner, rows, k, most):
            blocks, seconds = burst(runner, rows, k, most)
            taken = int((blocks[..., 0] >= 0).any(axis=0).sum())
            steps.extend([(rows.slot.tolist(), rows.live.tolist())] * taken)
            return blocks, seconds

        monkeypatch.setattr(Runner, "burst", record)
        monkeypatch.setattr(scheduler, "BURST_SECONDS", burst_seconds)
        samplings = [LOOPING, Sampling(max_new_tokens=30), Sampling(max_new_tokens=70)] * 3
        writers = [write(engine, [65 + i], sampling) for i, sampling in enumerate(samplings)]
        return list(run_generators(engine, writers)), steps

    assert steps_taken(0) == steps_taken(1e9)
