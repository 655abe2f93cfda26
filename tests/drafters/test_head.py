"""A head on disk, and the heads that are refused."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import tokenizers

from specformer_jax import Engine, Sampling, SpecformerError
from specformer_jax.drafters.formats.head import Head
from specformer_jax.drafters.formats.target_traits import TargetTraits
from specformer_jax.drafters.registry import KINDS, parse_head_settings
from specformer_jax.models.loader import TargetModel
from specformer_jax.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import write_tiny_model
from tests.support.engines import lively_head


@pytest.fixture(scope="module")
def model(tiny_model):
    return TargetModel.open(str(tiny_model), "float32")


@pytest.fixture(scope="module")
def head(model):
    traits = TargetTraits.of(model.config, Tokenizer.load(model.folder))
    return replace(lively_head("specformer", model), target=traits)


@pytest.fixture
def saved(head, tmp_path):
    head.save(tmp_path / "head")
    return tmp_path / "head"


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_head_loads_as_it_was(kind, model, tmp_path):
    head = lively_head(kind, model, depth=3, vocabulary=100)
    head = replace(head, vocabulary=head.vocabulary * 2, template_options={"thinking": False})
    head.save(tmp_path)
    loaded = Head.load(tmp_path)
    assert loaded.for_model(model, None).vocabulary is loaded.vocabulary
    jax.tree.map(np.testing.assert_array_equal, loaded.params, head.params)
    np.testing.assert_array_equal(loaded.vocabulary, head.vocabulary)
    assert (loaded.settings, loaded.base_model) == (head.settings, model.name)
    assert loaded.template_options == {"thinking": False}


def test_a_head_drafts_for_a_fine_tune_with_added_tokens_and_says_so(saved, tmp_path, caplog):
    tuned = write_tiny_model(tmp_path / "tuned", seed=1, vocab_size=261)
    tokenizer = tokenizers.Tokenizer.from_file(str(tuned / "tokenizer.json"))
    tokenizer.add_special_tokens(["<tool>", "</tool>"])
    tokenizer.save(str(tuned / "tokenizer.json"))
    prompts, hot = [[65, 260, 66]], Sampling(60, temperature=20.0, seed=0)
    with caplog.at_level("INFO"):
        engine = Engine.load(tuned, saved, k=2, batch_size=1)
    [done], [expected] = (
        engine.generate(prompts, hot),
        Engine.load(tuned, k=0).generate(prompts, hot),
    )
    assert done.token_ids == expected.token_ids
    assert done.accepted_drafts
    assert caplog.text.count("Verification keeps the output right") == 1


def test_a_head_for_a_model_with_added_tokens_drafts_without_them(head, model):
    tuned = replace(head, vocabulary=np.arange(261), base_fingerprint="another")
    assert tuned.for_model(model, Tokenizer.load(model.folder)).vocabulary.max() == 258


def test_a_head_that_cannot_fit_is_refused_with_the_sizes_that_differ(saved, tmp_path):
    other = write_tiny_model(tmp_path / "other", hidden_size=24, num_hidden_layers=3)
    with pytest.raises(SpecformerError, match="hidden_size 48 against 24, num_hidden_layers 2 a"):
        Engine.load(other, saved)
    (saved / "target.json").unlink()  # As the first release stored it.
    with pytest.raises(SpecformerError, match=r"does not fit .*48\) against .*24\)"):
        Engine.load(other, saved)


def test_a_head_for_another_tokenizer_is_refused(saved, tmp_path):
    path = write_tiny_model(tmp_path / "other", seed=1) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["vocab"] |= {"A": 66, "B": 65}
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(SpecformerError, match="another tokenizer"):
        Engine.load(path.parent, saved)


def test_a_folder_named_shipped_wins_over_the_word(head, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Head.load("shipped").settings.kind == "specformer-plus"
    head.save("shipped")
    assert Head.load("shipped").settings.kind == "specformer"


def test_a_k_beyond_the_heads_depth_is_refused(saved):
    with pytest.raises(SpecformerError, match="k is 5, beyond this head's depth of 4"):
        Engine.load(head=saved, k=5)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(name, saved):
    path = saved / name
    for damage in (lambda: path.write_bytes(path.read_bytes()[:-9]), path.unlink):
        damage()
        with pytest.raises(SpecformerError, match=path.suffix):
            Head.load(saved)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.update(format_version=2, new=1), "Upgrade"),
        (lambda config: config.update(format_version="2.0", new=1), "Upgrade"),
        (lambda config: config.update(format_version="new"), "should be a valid integer"),
        (lambda config: config.pop("format_version"), "not a specformer head"),
        (lambda config: config.pop("base_model"), "base_model"),
        (lambda config: config["head"].update(kind="specfromer"), "Did you mean 'specformer'"),
        (lambda config: config["head"].update(depth=3), "do not match"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(edit, message, saved):
    edit_config(saved, edit)
    with pytest.raises(SpecformerError, match=message):
        Engine.load(head=saved)


def test_a_later_format_of_the_targets_traits_asks_for_an_upgrade(saved):
    (saved / "target.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(SpecformerError, match=r"target\.json has format version 2.*Upgrade"):
        Head.load(saved)


@pytest.mark.parametrize("vocabulary", [[], [2, 1], [1, 1], [1, 259]])
def test_an_impossible_draft_vocabulary_is_refused(vocabulary, head, model):
    with pytest.raises(SpecformerError, match="do not match"):
        replace(head, vocabulary=np.array(vocabulary, int)).for_model(model, None)


def test_an_unknown_setting_is_refused_with_the_nearest():
    with pytest.raises(SpecformerError, match="depth"):
        parse_head_settings({"dept": 3}, "The test")
