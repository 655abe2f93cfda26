"""Training in 8 bits."""

import json
import shutil

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from specformer_jax import Engine, Sampling, SpecformerError
from specformer_jax.distill.config import DistillConfig
from specformer_jax.drafters.formats.head import Head
from specformer_jax.models.loader import ModelSource
from specformer_jax.ops.cpu import load_kernels
from specformer_jax.training.batch_cache import BatchCache
from specformer_jax.training.batch_source import BatchSource
from specformer_jax.training.packing import Packs
from specformer_jax.training.quantization import quantised
from specformer_jax.training.run import train
from tests.support.gguf_files import rewrite
from tests.support.runs import head_bytes


def test_it_teaches_nearly_the_same_and_shares_no_cached_batch(tiny_model, tmp_path):
    if not load_kernels().byte_weight_offset():
        pytest.skip("This processor has no 8-bit products.")
    model, cache = ModelSource.open(str(tiny_model)), BatchCache(tmp_path, 1e9)
    tokens = np.random.default_rng(0).integers(32, 127, (1, 64), np.int32)
    pack = Packs(tokens, np.zeros_like(tokens), np.arange(64)[None] > 0)
    configs = (DistillConfig(output_dir="run", quantization=x) for x in (None, "int8"))
    exact, rounded = (BatchSource(quantised(model, x), (2,), 64, cache)(pack) for x in configs)
    expected, found = (np.float32(batch.hidden_states) for batch in (exact, rounded))
    assert 0.005 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.15
    assert np.mean(rounded.likely_tokens[..., 0] == exact.likely_tokens[..., 0]) > 0.8


@pytest.mark.slow
def test_a_run_resumes_exactly_and_its_head_is_for_the_model_itself(configure, unbroken, tmp_path):
    train(config := configure("quantization=int8"))
    whole = head_bytes(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / "6")
    next((tmp_path / "corpus").glob("*-00004.safetensors")).unlink()
    train(config)
    assert head_bytes(tmp_path) == whole
    ours, theirs = (Head.load(folder / "head") for folder in (tmp_path, unbroken))
    assert ours.base_fingerprint == theirs.base_fingerprint

    shutil.rmtree(tmp_path / "checkpoints")
    shutil.rmtree(tmp_path / "head")
    with pytest.raises(SpecformerError, match='quantization was "int8" and is now null'):
        train(configure())


def test_the_head_alone_learns_nearly_the_same_from_the_same_corpus(configure, unbroken, tmp_path):
    train(configure("quantization=int8-head"))
    ours, theirs = (json.loads((x / "run.json").read_text()) for x in (tmp_path, unbroken))
    assert ours["corpus"] == theirs["corpus"]
    assert head_bytes(tmp_path) != head_bytes(unbroken)
    ours, theirs = ((x / "metrics.jsonl").read_text().splitlines() for x in (tmp_path, unbroken))
    assert json.loads(ours[-1])["loss"] == pytest.approx(json.loads(theirs[-1])["loss"], rel=0.05)


def test_it_cannot_be_switched_on_in_a_run_of_the_first_release(configure, unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["settings"]["quantization"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(SpecformerError, match="quantization was None and is now 'int8'"):
        train(configure("quantization=int8"))


@pytest.mark.parametrize("quantization", ["int8", "int8-head"])
def test_it_is_refused_without_the_cpu_kernels(quantization, configure):
    with pytest.raises(SpecformerError, match="Set quantization=null"):
        train(configure(f"quantization={quantization}", "mesh=data=2"))


@pytest.mark.slow
def test_a_run_on_rounded_weights_records_them_and_takes_no_other_corpus(configure, tmp_path):
    train(configure("quantization=q8_0"))
    assert Head.load(tmp_path / "head").base_fingerprint.endswith("-q8_0")
    shutil.rmtree(tmp_path / "checkpoints")
    shutil.rmtree(tmp_path / "head")
    with pytest.raises(SpecformerError, match="written with quantization=q8_0, not null"):
        train(configure())


@pytest.mark.slow
def test_a_head_trains_on_a_gguf_file_and_drafts_for_it(configure, converted, tmp_path):
    file = rewrite(converted / "llama.gguf", tmp_path / "a.gguf", kind=GGMLQuantizationType.Q4_0)
    train(configure(f"model={file}"))
    engine = Engine.load(head=tmp_path / "head", k=2, max_length=128)
    assert engine.model.name == str(file)
    assert engine.model.has_fingerprint(Head.load(tmp_path / "head").base_fingerprint)
    assert engine.generate(["Why?"], Sampling(8, ignore_eos=True))[0].finish_reason == "length"
