"""In float32 the tokens of real models are those of transformers."""

import functools
import gc

import pytest

from specformer_jax import Engine, Sampling
from specformer_jax.drafters.formats.head import Head
from specformer_jax.drafters.formats.target_traits import TargetTraits
from specformer_jax.models.loader import TargetModel
from specformer_jax.tokenizer.prompt import Prompt
from specformer_jax.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import SMOLLM
from tests.support.engines import tokens_of
from tests.support.reference import greedy_tokens, load_reference

pytestmark = pytest.mark.network

PROMPTS = [
    "Why is the sky blue?",
    "Repeat this line twice: one red fox, two grey owls, three old crows.",
    "What is 2 + 2? Answer with one number.",
]
SAMPLING = Sampling(max_new_tokens=16)


@functools.cache
def truth(name):
    tokenizer, reference = Tokenizer.load(TargetModel.open(name).folder), load_reference(name)
    prompts = [tokenizer.encode_prompt(Prompt("", text=text)) for text in PROMPTS]
    return [greedy_tokens(reference, ids, SAMPLING.max_new_tokens) for ids in prompts]


def assert_lossless(name, **options):
    expected = truth(name)
    gc.collect()  # Two copies of a large model may not fit.
    engine = Engine.load(name, dtype="float32", **options)
    assert tokens_of(engine.generate(PROMPTS, SAMPLING)) == expected
    return engine.stats


@pytest.mark.slow
def test_lookup_under_a_shared_budget():
    stats = assert_lossless(SMOLLM, head="lookup", k=4, draft_budget=1, batch_size=3)
    assert stats.tokens_per_step > 1


def test_the_default_is_the_shipped_head():
    assert assert_lossless(SMOLLM, batch_size=1).tokens_per_step > 1.3


def test_the_shipped_head_drafts_past_its_depth():
    engine = Engine.load(SMOLLM, k=8, batch_size=1)
    assert tokens_of(engine.generate(PROMPTS, SAMPLING)) == truth(SMOLLM)
    engine.generate([list(range(1000, 1012)) * 3], Sampling(max_new_tokens=40))
    assert engine.config.drafter.settings.depth == 4
    assert engine.stats.tokens_per_step > 5


def test_plain_decoding():
    assert_lossless(SMOLLM, k=0, batch_size=1)


def test_the_shipped_head_knows_its_models_architecture_and_tokenizer():
    model = TargetModel.open(SMOLLM)
    assert Head.load("shipped").target == TargetTraits.of(
        model.config, Tokenizer.load(model.folder)
    )


@pytest.mark.slow
@pytest.mark.parametrize("size", ["360M", "1.7B"])
def test_larger_models_with_their_default_draft_model(size):
    assert assert_lossless(SMOLLM.replace("135M", size), k=3, batch_size=3).tokens_per_step > 2


@pytest.mark.slow
def test_smollm3_thinking_and_not():
    """transformers needs 13 GB for it in float32."""
    name, chat = "HuggingFaceTB/SmolLM3-3B", Prompt("", text=PROMPTS[1])
    folder = TargetModel.open(name).folder
    prompts = [
        Tokenizer.load(folder, {"enable_thinking": thinks}).encode_prompt(chat)
        for thinks in (True, False)
    ]
    reference = load_reference(name)
    expected = [greedy_tokens(reference, ids, SAMPLING.max_new_tokens) for ids in prompts]
    del reference
    gc.collect()
    engine = Engine.load(name, k=3, batch_size=1, dtype="float32")
    assert tokens_of(engine.generate(prompts, SAMPLING)) == expected
    assert expected[0] != expected[1]


@pytest.mark.slow
def test_granite_with_its_experts():
    """transformers needs 6 GB for it in float32."""
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    assert assert_lossless(name, head="lookup", k=3, batch_size=3).tokens_per_step > 1
