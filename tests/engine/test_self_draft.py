"""The target's 4-bit copy drafts on the target's own cache, and leaves no trace in it."""

import itertools
from dataclasses import replace
from unittest import mock

import jax
import pytest

from specformer_jax import Engine, Sampling, SpecformerError
from specformer_jax.drafters.methods import self_draft
from specformer_jax.drafters.methods.lookup import LOOKUP
from specformer_jax.drafters.resolve import NamedDrafter, default_drafter
from specformer_jax.engine.config import EngineConfig
from specformer_jax.models.loader import ModelSource, TargetModel
from specformer_jax.models.memory import loaded_bytes
from specformer_jax.ops.cpu.quantized import has_integer_products
from specformer_jax.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import FAMILY_CONFIG, write_tiny_model
from tests.support.engines import ragged_prompts, tokens_of
from tests.support.reference import greedy_tokens, load_reference

PROMPTS, GREEDY = ragged_prompts(), Sampling(40)
SOURCE = self_draft.SelfDraftSource()
QUICK = [("gemma3_text", None, 1)]
CASES = [
    pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow)
    for case in itertools.product(FAMILY_CONFIG, [None, "data=2,model=2"], [1, 4])
]


@pytest.mark.parametrize(("family", "mesh", "batch_size"), CASES)
def test_it_is_mostly_right_and_changes_no_token(family, mesh, batch_size, tmp_path):
    folder = write_tiny_model(tmp_path, family, hidden_size=96)
    model = TargetModel.open(str(folder), "float32", mesh, jax.devices("cpu"))
    engine = Engine(model, Tokenizer.load(folder), EngineConfig(SOURCE, 3, 2.5, batch_size, 200))
    reference, completions = load_reference(folder), engine.generate(PROMPTS, GREEDY)
    assert tokens_of(completions) == [greedy_tokens(reference, ids, 40) for ids in PROMPTS]
    assert {kept for read, kept in engine.stats.outcomes if read == 3} == {0, 1, 2, 3}
    assert engine.stats.tokens_per_step > 2

    goes_on = [*PROMPTS[6], *completions[6].token_ids[:-1], 65, 66]
    assert tokens_of(engine.generate([goes_on], GREEDY)) == [greedy_tokens(reference, goes_on, 40)]
    assert engine.stats.reused_prompt_tokens >= 64


def test_an_untied_embedding_is_shared_and_never_rounded(tmp_path):
    model = TargetModel.open(str(write_tiny_model(tmp_path, hidden_size=96)), "float32")
    with mock.patch.object(model.checkpoint, "read", wraps=model.checkpoint.read) as read:
        _, variables = SOURCE.bind(model)
    names = {call.args[0] for call in read.call_args_list}
    assert ("lm_head.weight" in names, "model.embed_tokens.weight" in names) == (True, False)
    assert variables["params"]["embedding"] is model.params["embedding"]


@pytest.mark.slow
def test_log_probabilities_are_the_targets_own_to_the_bit(model, plain):
    engine = Engine(model, plain.tokenizer, EngineConfig(SOURCE, 3, None, 1, 160))
    sampling = Sampling(40, temperature=0.9, seed=1, logprobs=2)
    ours, theirs = (each.generate(PROMPTS, sampling) for each in (engine, plain))
    assert [done.logprobs for done in ours] == [done.logprobs for done in theirs]


def test_it_is_the_default_only_for_a_large_unquantised_model_that_has_room(
    tiny_model, plain, monkeypatch
):
    model = ModelSource.open(str(tiny_model))

    def default(model, k="auto"):
        return default_drafter(model, plain.tokenizer, k)

    assert default(model) is LOOKUP
    monkeypatch.setattr(self_draft, "MIN_BYTES", 1000)
    assert default(model) == (SOURCE if has_integer_products() else LOOKUP)
    assert default(replace(model, config=replace(model.config, bits_per_weight=8.5))) is LOOKUP
    just_the_model = loaded_bytes(model.config, model.compute) + 1000
    monkeypatch.setattr("specformer_jax.drafters.memory.free_bytes", lambda mesh: just_the_model)
    assert default(model) is LOOKUP
    with pytest.raises(SpecformerError, match=r"The 4-bit copy of .* needs"):
        NamedDrafter.open(draft_model="self").for_model(model, plain.tokenizer)
