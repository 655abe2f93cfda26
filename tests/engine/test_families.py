"""Windows, layers without RoPE and recurrent layers stay lossless wherever a draft is rejected."""

import functools
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specformer_jax import Engine, Sampling
from specformer_jax.drafters.methods.draft_model import DraftModel, DraftModelSource
from specformer_jax.engine.config import EngineConfig
from specformer_jax.models.loader import TargetModel
from specformer_jax.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import FAMILY_CONFIG, write_tiny_model
from tests.support.engines import ragged_prompts, tokens_of, unrounded_heads
from tests.support.reference import greedy_tokens, load_reference

K, GREEDY, PROMPTS = 3, Sampling(40), ragged_prompts()
# Each takes seconds to compile. Gemma has a window and experts. test_transformer.py has meshes.
QUICK = [("gemma4_text", None), ("qwen3_5_text", None)]
CASES = [
    pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow)
    for case in itertools.product(FAMILY_CONFIG, [None, "data=2,model=2"])
]


class Spoilt(DraftModel):
    """The target itself, but wrong wherever it would draft a multiple of 5."""

    def draft(self, state, carry, step):
        draft, state, carry = super().draft(state, carry, step)
        token = jnp.where(draft.token % 5 == 0, draft.token + 1, draft.token)
        return draft._replace(token=token), state, carry


class SpoiltSource(DraftModelSource):
    def bind(self, model):
        own, variables = super().bind(model)
        return Spoilt(own.settings, own.target, own.compute, own.config), variables


@pytest.fixture(scope="module")
def setups(tmp_path_factory):
    @functools.cache
    def setup(family, mesh):
        folder = write_tiny_model(tmp_path_factory.mktemp(family), family)
        model = TargetModel.open(str(folder), "float32", mesh, jax.devices("cpu"))
        config = EngineConfig(
            SpoiltSource(model), K, 2.5, batch_size=4, max_length=200, drafts_alone=True
        )
        with unrounded_heads():
            engine = Engine(model, Tokenizer.load(folder), config)
        engine.core.warm_up(4)
        reference = load_reference(folder)
        return engine, lambda prompts: [greedy_tokens(reference, ids, 40) for ids in prompts]

    return setup


@pytest.mark.parametrize(("family", "mesh"), CASES)
def test_a_shared_budget_in_refilled_batch_gives_the_tokens_of_transformers(family, mesh, setups):
    engine, truth = setups(family, mesh)
    completions = engine.generate(PROMPTS, GREEDY)
    assert tokens_of(completions) == truth(PROMPTS)
    assert {kept for read, kept in engine.stats.outcomes if read == K} == {*range(K + 1)}
    # The draft model's own state is right too, or it would fail more often than it was made to.
    spoilt = sum(token % 5 == 0 for done in completions for token in done.token_ids)
    failed = sum(n for (read, kept), n in engine.stats.outcomes.items() if kept < read)
    assert failed <= spoilt + len(PROMPTS)


@pytest.mark.parametrize(("family", "mesh"), CASES)
def test_a_shared_prefix_gives_the_tokens_of_transformers(family, mesh, setups):
    engine, truth = setups(family, mesh)
    engine.core.reset_prefix_cache()
    [answer] = tokens_of(engine.generate(PROMPTS[6:7], replace(GREEDY, max_new_tokens=20)))
    goes_on = [[*PROMPTS[6], *answer, 65, 66]]
    assert tokens_of(engine.generate(goes_on, GREEDY)) == truth(goes_on)
    assert engine.stats.reused_prompt_tokens == 64

    branches = [[*PROMPTS[6][:cut], *np.arange(70, 75).tolist()] for cut in (60, 60, 73, 30, 61)]
    assert tokens_of(engine.generate(branches, GREEDY)) == truth(branches)
    # A recurrent state must first be saved where a branch parts from the old prompt.
    reused, most = engine.stats.reused_prompt_tokens, 128 if engine.core.pool.is_recurrent else 192
    # Each part of a data axis has a cache of its own.
    assert most // 2 < reused <= most if mesh else reused == most
