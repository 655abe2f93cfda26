"""In float32 the tokens of real models are those of transformers."""

import functools
import gc

import pytest

from specformer_jax import Engine, Sampling
from specformer_jax.data.prompt import Message
from specformer_jax.data.tokenizer import Tokenizer
from specformer_jax.drafters.formats.head import Head
from specformer_jax.drafters.registry import KINDS
from specformer_jax.engine.loading import SHIPPED_HEADS
from specformer_jax.models.loader import TargetModel
from tests.support.checkpoints import SMOLLM
from tests.support.engines import lively_head, tokens_of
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
    prompts = [tokenizer.encode_chat([Message("user", text)]) for text in PROMPTS]
    return [greedy_tokens(reference, ids, SAMPLING.max_new_tokens) for ids in prompts]


def assert_lossless(name, head, k, batch_size):
    expected = truth(name)
    gc.collect()  # Two copies of a large model may not fit.
    model = TargetModel.open(name, "float32")
    head = lively_head(head, model, vocabulary=4096) if head in list(KINDS) else head
    engine = Engine(model, Tokenizer.load(model.folder), head, k, batch_size)
    assert tokens_of(engine.generate(PROMPTS, SAMPLING)) == expected
    return engine.stats


def test_lookup_on_a_batch():
    assert assert_lossless(SMOLLM, "lookup", k=4, batch_size=3).tokens_per_step > 1


@pytest.mark.parametrize(
    "folder", sorted(path.parent for path in SHIPPED_HEADS.glob("*/config.json"))
)
def test_a_shipped_head(folder):
    head = Head.load(folder)
    assert assert_lossless(head.base_model, head, k=4, batch_size=1).tokens_per_step > 1.3


@pytest.mark.parametrize(("head", "k"), [("none", 0), ("specformer", 2)])
def test_plain_decoding_and_a_random_head(head, k):
    assert_lossless(SMOLLM, head, k, batch_size=1)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["360M", "1.7B"])
def test_larger_models(size):
    assert_lossless(SMOLLM.replace("135M", size), "lookup", k=3, batch_size=3)
