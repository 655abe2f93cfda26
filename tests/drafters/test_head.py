"""A head on disk, and the heads that are refused."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from specformer_jax import Engine, SpecformerError
from specformer_jax.drafters.formats.head import FORMAT_VERSION, Head
from specformer_jax.drafters.registry import KINDS, parse_head_settings
from specformer_jax.models.loader import TargetModel
from tests.support.checkpoints import write_tiny_model
from tests.support.engines import lively_head


@pytest.fixture(scope="module")
def model(tiny_model):
    return TargetModel.open(str(tiny_model), "float32")


@pytest.fixture(scope="module")
def head(model):
    return lively_head("specformer", model)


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
    loaded.check_fits(model)
    jax.tree.map(np.testing.assert_array_equal, loaded.params, head.params)
    np.testing.assert_array_equal(loaded.vocabulary, head.vocabulary)
    assert (loaded.settings, loaded.base_model) == (head.settings, model.name)
    assert loaded.template_options == {"thinking": False}


def test_a_head_for_another_model_is_refused(saved, tmp_path):
    with pytest.raises(SpecformerError, match="was trained for the model"):
        Engine.load(write_tiny_model(tmp_path / "other", seed=1), saved)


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
        (lambda config: config.update(format_version=FORMAT_VERSION + 1, new=1), "Upgrade"),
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


@pytest.mark.parametrize("vocabulary", [[], [2, 1], [1, 1], [1, 259]])
def test_an_impossible_draft_vocabulary_is_refused(vocabulary, head, model):
    with pytest.raises(SpecformerError, match="do not match"):
        replace(head, vocabulary=np.array(vocabulary, int)).check_fits(model)


def test_an_unknown_setting_is_refused_with_the_nearest():
    with pytest.raises(SpecformerError, match="depth"):
        parse_head_settings({"dept": 3}, "The test")
