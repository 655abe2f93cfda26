"""Opening a model: what is read from its folder, and what is refused."""

import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import transformers
from jax.experimental.mesh_utils import create_device_mesh

from specformer_jax import SpecformerError
from specformer_jax.models import checkpoint
from specformer_jax.models.families.registry import parse_model_config, read_model_config
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.mesh import make_mesh
from specformer_jax.models.presets import PRESETS
from tests.support.checkpoints import TURN_END, WITH_EXPERTS, write_tiny_model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_tensors(folder, edit):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    edit(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("qwen3", {"model_type": "qwen4_moe", "architectures": None}, "qwen4_moe"),
        ("mixtral", {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}, "GptOss"),
        ("granitemoe", {"model_type": "granitemoehybrid", "architectures": None}, "moehybrid"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling"),
        ("mixtral", {"num_experts_per_tok": 5}, "5 experts, and there are 4"),
        ("qwen3_moe", {"num_experts": [8, 7]}, "num_experts"),
        ("llama", {"residual_multiplier": 0.22}, "residual_multiplier"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("qwen2", {"rope_scaling": {"type": "longrope", "factor": 4.0}}, "longrope"),
        ("mistral", {"rope_scaling": {"type": "yarn", "llama_4_scaling_beta": 1}}, "scaling_beta"),
        ("qwen2", {"rope_scaling": {"type": "linear", "factor": 0}}, "RoPE factor"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": float("inf")}}, "infinity"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "'factor' is missing"),
        ("llama", {"sliding_window": 8}, "sliding window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "lists 1 layers"),
        ("mistral", {"num_local_experts": 8}, "num_local_experts"),
        ("qwen3_5_text", {"model_type": "qwen3_next", "architectures": None}, "qwen3_next"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"text_config": {"use_bidirectional_attention": True}}, "bidirectional"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "no cache to read"),
        ("gemma4_text", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "skip in per_layer"),
        ("gemma4_text", {"model_type": "gemma4_assistant", "architectures": None}, "assistant"),
        ("llama", {"hidden_size": "48"}, "hidden_size"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers"),
    ],
)
def test_what_cannot_run_exactly_is_refused_by_name(family, changes, named, tmp_path):
    edit_config(write_tiny_model(tmp_path, family), **changes)
    (tmp_path / "model.safetensors").unlink()  # As before the download.
    with pytest.raises(SpecformerError, match=named):
        TargetModel.open(str(tmp_path))


@pytest.mark.parametrize(
    "family",
    [
        "mistral",
        "ministral",
        "smollm3",
        "gemma3_text",
        "qwen3_5_text",
        "granite",
        *WITH_EXPERTS,
        "gemma4_text",
        "gemma4_unified_text",
    ],
)
def test_a_key_that_is_left_out_means_what_it_does_to_transformers(family):
    sizes = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
    sizes += ["num_attention_heads", "max_position_embeddings", "eos_token_id"]
    explicit = transformers.AutoConfig.for_model(family).to_dict()
    kept = ["model_type"] if "gemma" in family else ["model_type", *sizes]
    sparse = {key: explicit[key] for key in kept if key in explicit}
    assert parse_model_config(sparse) == parse_model_config(explicit)


def test_yarn_stretches_the_context(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 800}
    assert read_model_config(write_tiny_model(tmp_path, rope_scaling=yarn)).context == 3200


def test_end_tokens_come_from_the_generation_config_and_else_from_the_config(tmp_path):
    write_tiny_model(tmp_path, end_tokens=(5, 256))
    assert read_model_config(tmp_path).end_tokens == (5, 256)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0}')
    assert read_model_config(tmp_path).end_tokens == (0,)
    (tmp_path / "generation_config.json").unlink()
    assert read_model_config(tmp_path).end_tokens == (TURN_END,)


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda tensors: tensors.pop(NORM), f"lack {NORM}"),
        (lambda tensors: tensors.update({NORM: np.ones(47, np.float32)}), r"shape \[47\]"),
        (lambda tensors: tensors.update({NORM: np.ones(48, np.int8)}), "I8"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(edit, named, tmp_path):
    edit_tensors(write_tiny_model(tmp_path), edit)
    with pytest.raises(SpecformerError, match=named):
        _ = TargetModel.open(str(tmp_path)).params


def test_a_missing_or_truncated_file_is_named(tmp_path):
    path = write_tiny_model(tmp_path, files=2) / "model-00002-of-00002.safetensors"
    for damage in (lambda: path.write_bytes(path.read_bytes()[:-10]), path.unlink):
        damage()
        with pytest.raises(SpecformerError, match=path.name):
            TargetModel.open(str(tmp_path))


def test_pickled_weights_are_never_loaded(tmp_path):
    (write_tiny_model(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(SpecformerError, match="safetensors"):
        TargetModel.open(str(tmp_path))


def test_an_unknown_dtype_is_refused(tiny_model):
    with pytest.raises(SpecformerError, match="float32 or bfloat16"):
        TargetModel.open(str(tiny_model), "float16")


@pytest.mark.parametrize(
    ("mesh", "shape"),
    [(None, (1, 1)), ("model=2", (4, 2)), (" model=3, data=2", (2, 3)), ({"data": 5}, (5, 1))],
)
def test_mesh_shapes(mesh, shape, tiny_model):
    model = TargetModel.open(str(tiny_model), mesh=mesh, devices=jax.devices("cpu"))
    assert model.mesh.devices.shape == shape


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ("data=2,model=4", "12 heads, its 6 key-value heads.*data=4,model=2 or data=2,model=3"),
        ("data=3,model=3", "needs 9 devices, and there are 8.*data=2,model=3"),
        *((text, "Write it like") for text in ("", "2x3", "data=0", "rows=2", "data=2,data=2")),
    ],
)
def test_an_unfit_mesh_is_refused_with_those_that_fit(mesh, message, tiny_model):
    with pytest.raises(SpecformerError, match=message):
        TargetModel.open(str(tiny_model), mesh=mesh, devices=jax.devices("cpu"))


def test_jax_orders_a_whole_tpu_slice_and_a_part_of_one_still_serves(monkeypatch):
    def chip(number):
        kind, coords = "TPU v5 lite", (number % 2, number // 2, 0)
        return SimpleNamespace(device_kind=kind, platform="tpu", coords=coords, core_on_chip=0)

    monkeypatch.setattr("specformer_jax.models.mesh.Mesh", lambda grid, names: grid)
    chips, model = [*map(chip, range(8))], PRESETS["qwen3-30b-a3b"]
    ordered = make_mesh("model=8", model, chips).tolist()
    assert ordered == create_device_mesh((1, 8), chips).tolist() != [chips]
    # These three are no box, which JAX would refuse.
    assert make_mesh("data=3", model, chips).ravel().tolist() == chips[:3]


def test_each_device_holds_only_its_share_of_a_matrix(tiny_model):
    model = TargetModel.open(str(tiny_model), mesh="data=2,model=3", devices=jax.devices("cpu"))
    for path, array in jax.tree.leaves_with_path(model.params):
        if path[-1].key == "kernel":
            assert {shard.data.size for shard in array.addressable_shards} == {array.size // 3}


@pytest.mark.parametrize(
    ("shape", "part"),
    [
        ((37, 16), np.s_[:,]),
        ((37, 16), np.s_[5:30,]),
        ((37, 16), np.s_[:, 4:12]),
        ((9, 128), np.s_[:,]),
        ((500,), np.s_[3:,]),
        ((4, 9, 16), np.s_[1:, 2:7]),
    ],
)
def test_a_large_tensor_is_read_in_blocks_to_where_jax_needs_no_copy(
    shape, part, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoint, "WEIGHTS_PER_READ", 100)
    stored = np.random.default_rng(0).normal(size=shape).astype(jax.numpy.bfloat16)
    safetensors.numpy.save_file({"tensor": stored}, tmp_path / "model.safetensors")
    read = checkpoint.SafetensorsCheckpoint(tmp_path).read("tensor", shape, part)
    np.testing.assert_array_equal(read, stored[part], strict=True)
    assert jax.device_put(read, jax.devices("cpu")[0]).unsafe_buffer_pointer() == read.ctypes.data


def test_a_tied_table_may_be_stored_under_the_lm_heads_name_alone(tmp_path):
    folder = write_tiny_model(tmp_path, tie_word_embeddings=True)
    usual = TargetModel.open(str(folder))
    fingerprint = usual.fingerprint
    weights = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    safetensors.torch.save_model(weights, folder / "other.safetensors")
    (folder / "other.safetensors").replace(folder / "model.safetensors")
    assert checkpoint.EMBEDDING not in checkpoint.SafetensorsCheckpoint(folder)
    model = TargetModel.open(str(folder))
    assert (model.config, model.fingerprint) == (usual.config, fingerprint)
    jax.tree.map(np.testing.assert_array_equal, model.params, usual.params)


def test_matrices_that_are_fused_may_be_stored_in_different_types(tmp_path):
    folder, name = write_tiny_model(tmp_path), "model.layers.0.self_attn.k_proj.weight"
    loaded = []
    for dtype in (np.float16, np.float32):
        edit_tensors(folder, lambda x, dtype=dtype: x.update({name: x[name].astype(dtype)}))
        loaded.append(TargetModel.open(str(folder)).params)
    jax.tree.map(np.testing.assert_array_equal, *loaded)
