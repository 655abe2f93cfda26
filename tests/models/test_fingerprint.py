"""What tells models apart."""

import pytest
import safetensors.numpy

from specformer_jax.drafters.formats.head import Head
from specformer_jax.models.loader import ModelSource
from tests.support.checkpoints import SMOLLM, write_tiny_model


def fingerprint(folder):
    return ModelSource.open(str(folder)).fingerprint


def test_it_follows_the_weights_and_not_their_storage(tiny_model, tmp_path):
    tensors = safetensors.numpy.load_file(tiny_model / "model.safetensors")
    wider = write_tiny_model(tmp_path / "wider", storage="float32")
    widened = {name: x.astype("float32") for name, x in tensors.items()}
    safetensors.numpy.save_file(widened, wider / "model.safetensors")
    assert fingerprint(wider) == fingerprint(tiny_model)
    assert fingerprint(write_tiny_model(tmp_path / "parts", files=3)) == fingerprint(tiny_model)


@pytest.mark.parametrize(("family", "layers"), [("qwen2", 4), ("qwen3_5_text", 2)])
def test_one_weight_of_any_tensor_counts(family, layers, tmp_path):
    path = write_tiny_model(tmp_path, family, num_hidden_layers=layers) / "model.safetensors"
    tensors, found = safetensors.numpy.load_file(path), {fingerprint(tmp_path)}
    for name, x in tensors.items():
        changed = x.copy()
        changed.flat[changed.size // 2 + 1] += 1
        safetensors.numpy.save_file({**tensors, name: changed}, path)
        found.add(fingerprint(tmp_path))
    assert len(found) == 1 + len(tensors)


def test_the_config_counts_where_it_changes_answers(tmp_path):
    changes = [
        {},
        {"rope_theta": 5e5},
        {"rope_scaling": {"rope_type": "linear", "factor": 2}},
        {"rms_norm_eps": 1e-6},
        {"hidden_act": "gelu_new"},
        {"end_tokens": (7,)},
        {"family": "mistral"},
    ]
    found = [fingerprint(write_tiny_model(tmp_path, **change)) for change in changes]
    assert len(set(found)) == len(changes)
    assert (
        fingerprint(write_tiny_model(tmp_path, transformers_version="9", use_cache=0)) == found[0]
    )


def test_stored_fingerprints_do_not_drift(tiny_model):
    model = ModelSource.open(SMOLLM)
    assert model.has_fingerprint("2-521a2e7e84165051b716f1984e08caff")
    shipped = Head.load("shipped").base_fingerprint
    assert model.has_fingerprint(shipped)
    assert not ModelSource.open(str(tiny_model)).has_fingerprint(shipped)
