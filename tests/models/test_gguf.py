"""GGUF files, against llama.cpp's converter and the `gguf` package."""

import json
import logging
import shutil
from dataclasses import replace

import gguf
import numpy as np
import psutil
import pytest
import safetensors.numpy
from gguf import GGMLQuantizationType as Type

from specformer_jax import Engine, Sampling, SpecformerError
from specformer_jax.drafters.methods import mtp
from specformer_jax.models.checkpoint import EMBEDDING
from specformer_jax.models.files import fetch_model
from specformer_jax.models.loader import ModelSource
from specformer_jax.models.quantization.gguf.blocks import PACKED_TYPES, unpack
from specformer_jax.models.weights import weight_table
from specformer_jax.protocol.model_defaults import serving_defaults
from tests.references.convert_gguf import MODELS
from tests.support.checkpoints import END_OF_TEXT, TURN_END
from tests.support.engines import tokens_of
from tests.support.gguf_files import rewrite, zeros

ALL = (slice(None),)
QUERIES = "model.layers.0.self_attn.q_proj.weight"


def opened(name, **options):
    return fetch_model(str(name), None, weights=True, **options).open()


def tensors_of(config, original):
    """Those of the model, and of its multi-token layer."""
    weights = weight_table(config)
    if "mtp.fc.weight" in original:
        weights += mtp._weights(mtp._spec(config))
    return {name: shape for weight in weights for name, shape in weight.tensors.items()}


@pytest.fixture
def changed(converted, tmp_path):
    return lambda name="llama", to="a.gguf", **changes: rewrite(
        converted / f"{name}.gguf", tmp_path / to, **changes
    )


@pytest.mark.parametrize("kind", PACKED_TYPES, ids=lambda kind: kind.name)
def test_any_bytes_unpack_to_the_weights_of_the_gguf_package(kind):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    data = np.random.default_rng(0).integers(0, 256, (40, 3 * size), np.uint8)
    matrix = unpack(data, kind)
    with np.errstate(invalid="ignore"):  # Some scales are infinite, or no number.
        found, expected = matrix.widened(), gguf.dequantize(data, kind)
    finite = np.isfinite(expected)
    assert finite.mean() > 0.8
    assert found[finite].tobytes() == expected[finite].tobytes()
    assert matrix.codes.max() == 2**matrix.bits - 1
    assert matrix.scales.dtype == np.float16


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_has_the_config_and_the_tensors_of_its_original(converted, name):
    (found, config), (original, expected) = map(
        opened, [converted / f"{name}.gguf", converted / name]
    )
    assert config == replace(expected, end_tokens=(TURN_END, END_OF_TEXT))
    for tensor, shape in tensors_of(config, original).items():
        for part in ALL, (slice(shape[0] // 3, shape[0] // 2 + 1),):
            ours, theirs = (x.read(tensor, shape, part).astype(float) for x in (found, original))
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6 * ("A_log" in tensor))


@pytest.mark.parametrize(("name", "kind"), [("llama", "q4_0"), ("qwen35", "q8_0")])
def test_reordered_rows_and_columns_stay_packed(converted, changed, name, kind):
    found, config = opened(changed(name, kind=Type[kind.upper()]))
    original, _ = opened(converted / name)
    matrices = {
        x: shape for x, shape in original.shapes.items() if shape[-1] % 32 == 0 < len(shape) - 1
    }
    assert len(matrices) >= 3
    for tensor, shape in matrices.items():
        widened = found.read_quantized(tensor, shape, slice(1, 7)).widened()
        assert np.array_equal(widened, found.read(tensor, shape, (slice(1, 7),)))
        exact = original.read(tensor, shape, (slice(1, 7),)).astype(float)
        assert np.linalg.norm(widened - exact) < 0.15 * np.linalg.norm(exact)
    assert config.bits_per_weight == 4.5 or name == "qwen35"


def test_a_file_decodes_as_its_original_rounded_alike_whatever_drafts(converted, changed):
    file, prompts = changed(kind=Type.Q8_0), ["Why is the sky blue?", "Hello"]
    sampling, limits = Sampling(24, ignore_eos=True), {"max_length": 128, "batch_size": 2}
    rounded = Engine.load(converted / "llama", k=0, quantization="q8_0", **limits)
    drafted = Engine.load(file, draft_model=changed(to="b.gguf", kind=Type.Q4_0), k=2, **limits)
    expected = tokens_of(rounded.generate(prompts, sampling))
    assert tokens_of(drafted.generate(prompts, sampling)) == expected
    assert len(set(expected[0])) > 8
    assert not any(x.path == str(file) for x in psutil.Process().memory_maps())


def test_a_split_file_opens_from_any_part_and_only_whole(changed, tmp_path):
    whole = ModelSource.open(str(changed(kind=Type.Q8_0)))
    first = changed(to="b.gguf", kind=Type.Q8_0, tensors_a_part=8)
    last = first.with_name("b-00003-of-00003.gguf")
    assert {ModelSource.open(str(x)).fingerprint for x in (first, last)} == {whole.fingerprint}
    with pytest.raises(SpecformerError, match="belongs to a model in 3 parts"):
        opened(shutil.copy(first, tmp_path / "renamed.gguf"))
    last.unlink()
    with pytest.raises(SpecformerError, match=r"no GGUF file at .*00003-of-00003.*all its parts"):
        opened(first)


def test_a_file_needs_no_suffix_and_a_folder_points_to_its_file(changed, tmp_path):
    assert opened(changed(to="sha256-0a1b"))[1].vocab_size == 259
    assert opened(changed(to="z-00001-of-00001.gguf"))[1].vocab_size == 259
    changed(to="mmproj-F16.gguf")
    with pytest.raises(SpecformerError, match=r"Did you mean .*/z-00001"):
        opened(tmp_path)


def test_other_types_are_widened_with_one_notice(changed, caplog):
    data = np.random.default_rng(0).integers(0, 60, (32, 36), np.uint8)
    file = changed(kind=Type.Q8_0, tensors={"blk.0.ffn_down.weight": (data, Type.IQ4_NL)})
    with caplog.at_level(logging.WARNING):
        model = ModelSource.open(str(file))
    assert ["IQ4_NL are widened" in message for message in caplog.messages] == [True]
    name, shape = "model.layers.0.mlp.down_proj.weight", (32, 64)
    assert model.checkpoint.read_quantized(name, shape, slice(None)) is None
    assert np.array_equal(
        model.checkpoint.read(name, shape, ALL), gguf.dequantize(data, Type.IQ4_NL)
    )
    assert model.config.bits_per_weight == pytest.approx(8.5 + (32 - 8.5) * 2048 / 26_720)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "phi3"}, {}, "architecture phi3 is not supported"),
        ({"general.type": "adapter"}, {}, "holds no model, but is of the type adapter"),
        ({"llama.attention.causal": False}, {}, "is_causal is False"),
        ({"llama.pooling_type": 1}, {}, "makes embeddings"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "RoPE type longrope"),
        ({"llama.rope.dimension_count": 4}, {}, "partial_rotary_factor is not supported"),
        ({"llama.block_count": 2**30}, {}, "21 tensors for 1073741824 layers"),
        ({"llama.block_count": 1}, {}, "has the tensor blk.1."),
        ({"llama.embedding_length": None}, {}, "'embedding_length' is missing"),
        ({"llama.attention.head_count": 0}, {}, "holds no whole model"),
        ({"llama.attention.head_count_kv": 1}, {}, r"attn_k.weight has the shape \[16, 32\]"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks model.layers.1.mlp.up_proj"),
        ({}, {"blk.0.ffn_up.scale": zeros(1)}, "has the tensor blk.0.ffn_up.scale"),
        ({}, {"blk.0.attn_q_norm.weight": zeros(8)}, "has the tensor blk.0.attn_q_norm"),
        ({}, {"rope_freqs.weight": (np.float32([1, 3, 2, 4]), Type.F32)}, "not Llama 3's"),
        ({}, {"output.weight": (np.zeros((259, 32), np.int8), Type.I8)}, "of the type I8"),
    ],
)
def test_what_would_not_run_right_is_refused(changed, metadata, tensors, message):
    file = changed(metadata=metadata, tensors=tensors)
    with pytest.raises(SpecformerError, match=message) as caught:
        fetch_model(str(file), None, weights=False)
    assert str(caught.value).count(str(file)) == 1


def test_a_file_that_is_cut_anywhere_is_refused(converted, tmp_path):
    data, file = (converted / "llama.gguf").read_bytes(), tmp_path / "a.gguf"
    for size in (0, 3, 8, 20, *range(100, len(data), 1999), len(data) - 1):
        file.write_bytes(data[:size])
        with pytest.raises(SpecformerError, match="cut short or damaged"):
            opened(file)
    file.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SpecformerError, match="git lfs pull"):
        opened(file)


def test_a_damaged_header_opens_or_gets_a_clear_error(converted, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECFORMER_CACHE", str(tmp_path))
    source, file, refused = converted / "llama.gguf", tmp_path / "a.gguf", 0
    rng, header = np.random.default_rng(0), gguf.GGUFReader(source).data_offset
    for _ in range(100):
        data = bytearray(source.read_bytes())
        data[rng.integers(header)] ^= 1 << rng.integers(8)
        file.write_bytes(data)
        try:
            opened(file)
        except SpecformerError as error:
            refused += str(file) in str(error)
    assert refused > 50


def test_a_type_that_the_package_does_not_know_is_named(converted, tmp_path):
    data = bytearray((converted / "llama.gguf").read_bytes())
    data[data.index(b"token_embd.weight") + len("token_embd.weight") + 20] = 31  # Once Q4_0_4_4.
    (tmp_path / "a.gguf").write_bytes(data)
    with pytest.raises(SpecformerError, match=r"token_embd\.weight .* unknown type 31"):
        opened(tmp_path / "a.gguf")


def test_the_fingerprint_has_every_weight_and_not_the_description(changed):
    file = changed(kind=Type.Q4_0)
    renamed = changed(to="b.gguf", kind=Type.Q4_0, metadata={"general.name": "Another"})
    expected, data = ModelSource.open(str(renamed)).fingerprint, file.read_bytes()
    assert ModelSource.open(str(file)).fingerprint == expected
    for tensor in gguf.GGUFReader(renamed).tensors[::3]:
        copy = bytearray(data)
        last = tensor.data_offset + tensor.n_bytes - 1 + len(data) - renamed.stat().st_size
        copy[last] ^= 1
        file.write_bytes(copy)
        assert ModelSource.open(str(file)).fingerprint != expected


def test_the_small_files_have_the_sampling_and_are_made_again_if_damaged(changed):
    file = changed(metadata={"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    folder = fetch_model(str(file), None, weights=False).folder
    (folder / "generation_config.json").write_text("{}")
    defaults = serving_defaults(fetch_model(str(file), None, weights=False).folder, 64)
    assert (defaults.temperature, defaults.top_k) == (0.6, 20)


def test_an_adapter_applies_to_a_file_in_the_original_order(changed, tmp_path):
    file, adapter = changed(kind=Type.Q8_0), tmp_path / "adapter"
    a, b = np.random.default_rng(0).normal(size=(2, 32, 32)).astype(np.float32)
    module = f"base_model.model.{QUERIES.removesuffix('.weight')}"
    settings = {"peft_type": "LORA", "r": 32, "lora_alpha": 32, "target_modules": ["q_proj"]}
    adapter.mkdir()
    settings["base_model_name_or_path"] = str(file)
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    factors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    safetensors.numpy.save_file(factors, adapter / "adapter_model.safetensors")

    model, base = ModelSource.open(str(adapter)), ModelSource.open(str(file))
    assert np.array_equal(model.checkpoint.factors(QUERIES), (a, b))
    for name, shape in (QUERIES, (32, 32)), (EMBEDDING, (259, 32)):
        found = model.checkpoint.read_quantized(name, shape, slice(None))
        assert np.array_equal(found.widened(), base.checkpoint.read(name, shape, ALL))
    assert model.config.bits_per_weight == 8.5
    assert model.fingerprint != base.fingerprint
