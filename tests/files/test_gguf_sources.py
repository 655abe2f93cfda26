"""GGUF files on the hub and in buckets."""

import time

import pytest
import transformers  # noqa: F401, or each tokenizer would start a process that imports it.
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants

from specformer_jax import SpecformerError
from specformer_jax.files import gguf as sources
from specformer_jax.files.gguf_names import find_tagged, list_tags
from specformer_jax.models.files import fetch_model
from specformer_jax.models.loader import ModelSource
from specformer_jax.models.pin import Pin
from tests.support.checkpoints import files_of
from tests.support.gguf_files import rewrite
from tests.support.stand_in_bucket import serve_buckets_from
from tests.support.stand_in_hub import stand_in_hub

BY_TAG = {
    "F16": "Qwen3-4B-f16.gguf",
    "BF16": "BF16/Qwen3-4B-BF16-00001-of-00002.gguf",
    "Q4_K": "Qwen3-4B.Q4_K.gguf",
    "Q4_K_M": "Qwen3-4B-Q4_K_M.gguf",
    "UD-Q4_K_M": "Qwen3-4B-UD-Q4_K_M.gguf",
    "IQ4_XS": "Qwen3-4B.i1-IQ4_XS.gguf",
    "Q8_0": "qwen2.5-0.5b-instruct-q8_0.gguf",
    "FP16": "qwen2.5-0.5b-instruct-fp16.gguf",
    "model.gguf": "model.gguf",
}
OTHERS = ["mmproj-F16.gguf", "mtp-Qwen3-4B-Q8_0.gguf", "imatrix.gguf", "Q4_K_M.md"]


@pytest.fixture
def hub(monkeypatch, tmp_path, converted):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The client waits between retries.
    monkeypatch.setattr(sources, "_HEADER_BYTES", 8000)
    (folder := tmp_path / "files").mkdir()
    source = converted / "llama3.gguf"
    rewrite(source, folder / "tiny-BF16.gguf")
    rewrite(source, folder / "tiny-Q8_0.gguf", kind=Type.Q8_0, tensors_a_part=16)
    rewrite(source, folder / "tiny-Q2_K.gguf", metadata={"general.architecture": "phi3"})
    files = {f"Q8_0/{name}" if "Q8" in name else name: x for name, x in files_of(folder).items()}
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.add("lab/tiny", files)
        yield hub


def downloaded(tmp_path):
    return sorted(file.name for file in (tmp_path / "hub").rglob("*.gguf"))


def test_a_tag_names_one_model_exactly():
    files = [*BY_TAG.values(), "BF16/Qwen3-4B-BF16-00002-of-00002.gguf", *OTHERS]
    assert sorted(list_tags(files)) == sorted(BY_TAG)
    for tag, file in BY_TAG.items():
        assert find_tagged(files, tag.lower()) == find_tagged(files, file) == [file]


def test_only_the_chosen_parts_are_downloaded_and_then_serve_offline(hub, tmp_path, monkeypatch):
    model = ModelSource.open("lab/tiny:q8_0")
    assert downloaded(tmp_path) == [f"tiny-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
    assert model.public_name == "lab/tiny:q8_0"
    assert model.config.layers[0].rope.scaling.factor == 16
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ModelSource.open("lab/tiny:Q8_0").fingerprint == model.fingerprint
    with pytest.raises(SpecformerError, match="HF_HUB_OFFLINE is set"):
        ModelSource.open("lab/tiny:BF16")


def test_the_header_is_enough_to_plan_and_to_refuse(hub, tmp_path):
    assert fetch_model("lab/tiny:Q8_0", None, weights=False).config.bits_per_weight
    with pytest.raises(SpecformerError, match="lab/tiny:Q2_K: the architecture phi3"):
        ModelSource.open("lab/tiny:Q2_K")
    assert downloaded(tmp_path) == []


def test_a_pin_keeps_the_file_that_a_job_began_with(hub, converted):
    began = ModelSource.open("lab/tiny:BF16")
    hub.add("lab/tiny", {"tiny-BF16.gguf": (converted / "qwen3.gguf").read_bytes()})
    assert ModelSource.open("lab/tiny:BF16").config.family == "Qwen3"
    pinned = ModelSource.open("lab/tiny:BF16", revision=Pin(None, began.commits))
    assert pinned.fingerprint == began.fingerprint


def test_a_name_that_does_not_choose_one_model_is_told_the_choice(hub):
    hub.add(
        "lab/odd", dict.fromkeys(["a-Q4_0.gguf", "b-Q4_0.gguf", "c-F16-00001-of-00002.gguf"], b"x")
    )
    hub.add("lab/gated", {"a-F16.gguf": b"x"})
    hub.gated.add("lab/gated")
    for name, message in {
        "lab/tiny": "as in lab/tiny:Q8_0. It has Q8_0, BF16, Q2_K",
        "lab/tiny:F16": "no GGUF file of F16. Choose one of these: Q8_0, BF16, Q2_K",
        "lab/odd:Q4_0": "several files of Q4_0.*as in lab/odd:a-Q4_0.gguf",
        "lab/odd:F16": "lacks the part c-F16-00002-of-00002.gguf",
        "lab/gated:F16": "is gated",
        "lab/missing:F16": "no model called lab/missing",
        "lab/missing.gguf": "no GGUF file at .*lab/missing.gguf",
    }.items():
        with pytest.raises(SpecformerError, match=message):
            ModelSource.open(name)


def test_a_split_file_in_a_bucket(hub, tmp_path, monkeypatch):
    serve_buckets_from(monkeypatch, tmp_path)
    name = "files/tiny-Q8_0-00001-of-00002.gguf"
    assert fetch_model(f"gs://{name}", None, weights=False).config.vocab_size == 259
    assert not (tmp_path / "cache" / "buckets").exists()
    assert ModelSource.open(f"gs://{name}").fingerprint == ModelSource.open(name).fingerprint
    assert len(list((tmp_path / "cache" / "buckets").rglob("*.gguf"))) == 2
