"""Quantised safetensors, against what tests/references/run_quantizers.py recorded."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from specformer_jax import SpecformerError
from specformer_jax.models.families.registry import read_model_config
from specformer_jax.models.quantization.checkpoint import open_safetensors
from tests.models.test_loader import edit_config
from tests.support.checkpoints import write_tiny_model

RECORDED = Path(__file__).parents[1] / "references" / "quantized.zip"
CASES = sorted({name.split("/")[0] for name in zipfile.ZipFile(RECORDED).namelist()})
NAME, SHAPE = "m.weight", (32, 96)


@pytest.fixture
def case(tmp_path):
    """Gives the folder of a recorded case, with tensors and keys replaced. None removes one."""

    def unpack(name, tensors=lambda stored: {}, **keys):
        with zipfile.ZipFile(RECORDED) as archive:
            settings = json.loads(archive.read(f"{name}/config.json"))["quantization_config"]
            stored = safetensors.torch.load(archive.read(f"{name}/model.safetensors"))
        stored = {k: x for k, x in (stored | tensors(stored)).items() if x is not None}
        safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings | keys}))
        return tmp_path

    return unpack


def assert_reads_as_recorded(folder):
    """Ours are float32. A library rounds the same products to the type of its scales."""
    expected = safetensors.torch.load_file(folder / "model.safetensors")["expected"]
    found = open_safetensors(folder).read(NAME, SHAPE, (slice(None),))
    assert torch.equal(torch.from_numpy(found).to(expected.dtype), expected)


@pytest.mark.parametrize("name", CASES)
def test_weights_equal_those_of_the_formats_own_library(name, case):
    assert_reads_as_recorded(folder := case(name))
    checkpoint = open_safetensors(folder)
    whole, some = (checkpoint.read_quantized(NAME, SHAPE, x) for x in (slice(None), slice(13, 19)))
    assert checkpoint.shapes[NAME] == SHAPE
    assert some.format == whole.format
    np.testing.assert_array_equal(some.widened(), whole.widened()[13:19])


def zeros(*shape, dtype):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "tensors", "keys"),
    [
        # The second version under the first one's name.
        ("gptq-v2-8-act-order", {}, {"checkpoint_format": "gptq", "format": "gptq"}),
        # A module with settings of its own.
        ("gptq-4", {}, {"bits": 8, "group_size": 128, "dynamic": {"m": {"group_size": 32}}}),
        ("gptq-4", {"m.g_idx": None}, {}),
        ("gptq-4", {"m.g_idx": zeros(96, dtype=torch.int32)}, {}),
        ("gptq-4", {"m.bias": zeros(32, dtype=torch.float16)}, {}),
        ("awq", {}, {"version": "GEMM", "modules_to_not_convert": ["m"]}),
        ("w4a16", {"m.weight_zero_point": zeros(32, 3, dtype=torch.int8)}, {}),
        ("w4a16", {"m.weight_g_idx": zeros(96, dtype=torch.int32) - 1}, {}),
        ("w4a16", {}, {"sparsity_config": {"format": "dense"}, "transform_config": {}}),
        ("fp8-block", {"m.input_scale": torch.tensor(0.5), "m.k_scale": torch.tensor(2.0)}, {}),
    ],
)
def test_what_other_tools_write_differently_reads_the_same(name, tensors, keys, case):
    assert_reads_as_recorded(case(name, lambda _: tensors, **keys))


@pytest.mark.parametrize(
    ("name", "file", "contents"),
    [
        ("modelopt-tensor", "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
        ("gptq-4", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_a_file_beside_the_config_may_name_the_format(name, file, contents, case):
    edit_config(folder := case(name), quantization_config=None)
    (folder / file).write_text(json.dumps(contents))
    assert_reads_as_recorded(folder)


@pytest.mark.parametrize(
    ("name", "tensors", "keys", "named"),
    [
        ("fp8-block", lambda _: {"m.weight_scale_inv": None}, {}, "F8_E4M3, but has no scales"),
        ("fp8-block", lambda _: {}, {"weight_block_size": [128, 128]}, "2 x 3 scales fit no"),
        ("fp8-block", lambda x: {NAME: x[NAME].bfloat16()}, {}, "its weight is bfloat16"),
        ("fp8-block", lambda x: {NAME: x[NAME].view(torch.float8_e5m2)}, {}, "F8_E5M2"),
        ("awq", lambda _: {"m.qzeros": None}, {}, "has no 'qzeros'"),
        ("awq", lambda _: {}, {"quant_method": "gptq", "format": None}, "config.json calls for"),
        ("gptq-4", lambda x: {"m.g_idx": x["m.g_idx"] // 2}, {}, "g_idx does not make groups"),
        ("gptq-4", lambda x: {"m.g_idx": x["m.g_idx"][:0]}, {}, "cannot be read as gptq"),
        ("w4a16-zeros", lambda _: {"m.weight_zero_point": None}, {}, "has no 'weight_zero_point'"),
        ("w4a16-act-order", lambda _: {"m.weight_g_idx": None}, {}, "has no 'weight_g_idx'"),
        ("gptq-4-zeros-act-order", lambda _: {"m.g_idx": None}, {}, "has no 'g_idx'"),
    ],
)
def test_tensors_that_do_not_fit_the_format_are_refused(name, tensors, keys, named, case):
    with pytest.raises(SpecformerError, match=named):
        open_safetensors(case(name, tensors, **keys)).read(NAME, SHAPE, (slice(None),))


def compressed(layout="pack-quantized", weights=None, **keys):
    groups = {"group_0": {"weights": weights or {"num_bits": 4, "group_size": 128}}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, **keys}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"quant_algo": "NVFP4"}, "ModelOpt's NVFP4"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        # GPTQModel divides by the tensor that all others multiply by.
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "semantics inverse"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ with version gemv"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ in 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"m": {"bits": 2}}}, "GPTQ in 2 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "hadamard"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "positive whole"),
        (compressed("nvfp4-pack-quantized"), "nvfp4"),
        (compressed("dense"), "format dense"),
        (compressed(weights={"num_bits": 6}), "in 6 bits"),
        (compressed("float-quantized", {"num_bits": 4, "type": "float"}), "float weights of 4"),
        (compressed(transform_config={"config_groups": {"R4": {}}}), "transforms"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        ("awq", "Restore the model's own config"),
    ],
)
def test_other_formats_are_refused_by_name_from_the_config(settings, named, tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(SpecformerError, match=named):
        read_model_config(tmp_path)


@pytest.mark.parametrize(
    ("keys", "bits"),
    [
        ({"compression_config": compressed()}, 4.25),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, 4.5),
        ({"quantization_config": {"quant_method": "fbgemm_fp8"}}, 8),
        ({"quantization_config": compressed("dense", config_groups={}, kv_cache_scheme={})}, None),
    ],
)
def test_the_config_alone_tells_the_size_of_a_weight(keys, bits, tmp_path):
    assert read_model_config(write_tiny_model(tmp_path, **keys)).bits_per_weight == bits
