"""A mesh gives the tokens of one device. The vocabulary of 259 divides by neither 2 nor 3."""

import jax
import pytest

from specformer_jax import Sampling
from specformer_jax.drafters.registry import DEFAULT_KIND
from specformer_jax.engine.compare import next_logits
from specformer_jax.engine.speculation.memory import Sharing
from specformer_jax.models.loader import TargetModel
from tests.support.engines import DRAFT_MODEL, make_engine, ragged_prompts, tokens_of

PREFIX = ragged_prompts([50], seed=1)[0]
PROMPTS = [*ragged_prompts(), *([*PREFIX, 40 + i] for i in range(5))]
SAMPLINGS = [
    Sampling(max_new_tokens=16),
    Sampling(16, temperature=20.0, seed=0),  # Padding would be drawn, if it could be.
    Sampling(8, 1.2, seed=0, top_k=30, top_p=0.8, min_p=0.01, repetition_penalty=1.4),
]


@pytest.mark.parametrize(
    ("mesh", "drafter", "budget"),
    [
        ("data=2,model=3", DEFAULT_KIND, 1.5),
        pytest.param("data=4,model=2", "lookup", None, marks=pytest.mark.slow),
        pytest.param("data=2,model=2", DRAFT_MODEL, 1.5, marks=pytest.mark.slow),
    ],
)
def test_a_mesh_gives_the_tokens_of_one_device(
    mesh, drafter, budget, tiny_model, model, wide_engine, monkeypatch
):
    sharded = TargetModel.open(str(tiny_model), "float32", mesh, jax.devices("cpu"))
    engine = make_engine(sharded, drafter, k=4, batch_size=4, draft_budget=budget)
    for each in (engine, wide_engine(drafter)):  # Which answers come first depends on the batch.
        monkeypatch.setattr(each.core, "sharing", Sharing.NONE)
    for sampling in SAMPLINGS:
        expected = wide_engine(drafter).generate(PROMPTS, sampling)
        completions = engine.generate(PROMPTS, sampling)
        assert tokens_of(completions) == tokens_of(expected)
        if budget:
            assert engine.stats.steps < engine.stats.tokens
            assert engine.stats.verified_drafts <= budget * engine.stats.steps + 4
        elif not sampling.top_k:  # Only the CPU kernels filter a head's drafts too.
            assert [done.steps for done in completions] == [done.steps for done in expected]
        assert engine.stats.reused_prompt_tokens >= 32
    assert next_logits(sharded, PREFIX) == pytest.approx(next_logits(model, PREFIX), abs=1e-4)

    # Every part of the data axis has every answer.
    engine.core.sharing = Sharing.ALL
    first, again = (engine.generate(PROMPTS[:4], SAMPLINGS[1]) for _ in range(2))
    assert tokens_of(again) == tokens_of(first)
    assert engine.stats.tokens_per_step > (2.2 if budget else 4)

    # Beside a running sequence on its shard, a prompt still goes to where its pages are.
    engine.core.reset_prefix_cache()
    [long] = ragged_prompts([140], seed=2)
    engine.generate([long], Sampling(1))
    engine.generate([[65], long], Sampling(2))
    assert engine.stats.reused_prompt_tokens == 128
