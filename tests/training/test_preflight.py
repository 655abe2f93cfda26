"""What is refused before any weights are read."""

import os
import re
import shutil
from dataclasses import replace

import pytest

from specformer_jax import SpecformerError
from specformer_jax.distill.shards import Manifest
from specformer_jax.training.planning.preflight import check_fits, check_without_weights
from specformer_jax.training.run import train
from tests.support.checkpoints import files_of, write_tiny_model
from tests.support.stand_in_hub import stand_in_hub


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("template_options.tone=dry", "another vocabulary, chat template"),
        ("data.max_new_tokens=13", "data.max_new_tokens was 12"),
        ("train.init_from=/absent/head", "no head folder"),
    ],
)
def test_it_refuses_in_the_words_of_the_run(configure, unbroken, tmp_path, change, cause):
    shutil.copytree(unbroken / "corpus", tmp_path / "corpus")
    with pytest.raises(SpecformerError, match=cause) as refusal:
        check_without_weights(configure(change))
    with pytest.raises(SpecformerError, match=re.escape(str(refusal.value))):
        train(configure(change))


@pytest.mark.parametrize("length", [12, 13, 63])
@pytest.mark.parametrize("start", [train, check_without_weights])
def test_packs_that_may_be_too_short_are_refused_first(configure, tmp_path, start, length):
    with pytest.raises(SpecformerError, match=rf"pack_length is {length}, .* Raise it to 64, or"):
        start(configure(f"train.pack_length={length}"))
    assert not (tmp_path / "corpus").exists()


def test_short_packs_are_refused_until_the_corpus_is_finished(configure, unbroken, tmp_path):
    corpus = shutil.copytree(unbroken / "corpus", tmp_path / "corpus")
    check_without_weights(configure("train.pack_length=63"))
    next(corpus.glob("*-ending.json")).unlink()
    check_without_weights(configure("train.pack_length=64"))
    with pytest.raises(SpecformerError, match="Raise it to 64"):
        check_without_weights(configure("train.pack_length=63"))


def test_a_corpus_that_is_there_is_judged_by_its_own_sequences(configure, unbroken):
    config = configure(f"data.corpus={unbroken / 'corpus'}", "train.pack_length=12")
    with pytest.raises(SpecformerError, match="the corpus has a sequence of"):
        train(config)


def test_a_head_to_start_from_must_fit_the_model(configure, unbroken, tmp_path):
    parent = f"train.init_from={unbroken / 'head'}"
    check_without_weights(configure(parent))
    other = write_tiny_model(tmp_path / "other", num_hidden_layers=5)
    with pytest.raises(SpecformerError, match="does not fit"):
        check_without_weights(configure(parent, f"model={other}"))


def test_a_shared_corpus_is_judged_by_the_commit_that_wrote_it(
    configure, unbroken, tiny_model, tmp_path, monkeypatch
):
    corpus = shutil.copytree(unbroken / "corpus", tmp_path / "shared")
    config = configure("model=lab/tiny", f"data.corpus={corpus}", "data.max_new_tokens=13")
    cache = os.environ["SPECFORMER_CACHE"]
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        monkeypatch.setenv("SPECFORMER_CACHE", cache)  # Or the kernels would be compiled again.
        first = hub.add("lab/tiny", files_of(tiny_model))
        hub.add("lab/tiny", files_of(tiny_model) | {"chat_template.jinja": b"another"})
        replace(Manifest.read(corpus), commits={"lab/tiny": first}).write(corpus)
        assert check_without_weights(config).folder.name == first


def test_distillations_memory_counts_until_a_shard_is_made(configure, tmp_path):
    Manifest("any", "any", "any", {}).write(tmp_path / "corpus")
    config = configure("data.batch_size=100000000")
    with pytest.raises(SpecformerError, match="Distillation needs"):
        check_fits(config, check_without_weights(config))
