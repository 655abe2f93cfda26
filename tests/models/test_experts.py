"""What goes wrong with mixtures of experts in other engines. Each report is named by its number."""

import json
import math
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from specformer_jax.errors import SpecformerError
from specformer_jax.models.families.registry import parse_model_config
from specformer_jax.models.loader import ModelSource, TargetModel
from specformer_jax.models.memory import count_bytes, matrix_weights
from specformer_jax.models.presets import PRESETS
from specformer_jax.models.weights import weight_table
from specformer_jax.ops import Backend
from specformer_jax.ops.experts import Router, mix
from specformer_jax.ops.select import kernels_for
from tests.models.test_loader import edit_config, edit_tensors
from tests.models.test_transformer import TOKENS, assert_matches_transformers, forward
from tests.support.adapters import load_with_peft, write_adapter
from tests.support.checkpoints import WITH_EXPERTS, write_tiny_model
from tests.support.quantized import RandomlyQuantized
from tests.support.reference import load_reference

# Of released models, without the keys of their vision towers or lists that follow from other keys.
CONFIGS = Path(__file__).with_name("configs")
EXPERTS, PER_TOKEN, WIDTH, HIDDEN, ROWS = 8, 3, 40, 12, 50
RNG = np.random.default_rng(0)
ROUTER, X = (RNG.normal(size=(rows, WIDTH)).astype(np.float32) for rows in (EXPERTS, ROWS))
GATE_UP = RNG.normal(0, 0.2, (EXPERTS, 2 * HIDDEN, WIDTH)).astype(np.float32)
DOWN = RNG.normal(0, 0.2, (EXPERTS, WIDTH, HIDDEN)).astype(np.float32)


def by_hand(x, router):
    logits = x @ router.T
    chosen = np.argsort(-logits, kind="stable")[:PER_TOKEN]
    weights = np.exp(logits[chosen] - logits.max())
    gate, up = np.split(GATE_UP[chosen] @ x, 2, axis=1)
    hidden = gate / (1 + np.exp(-gate)) * up
    return np.einsum("e,ewh,eh->w", weights / weights.sum(), DOWN[chosen], hidden)


@pytest.fixture(scope="module", params=["kernels", "xla"])
def mixed(request):
    backend = kernels_for("cpu", "float32") if request.param == "kernels" else Backend()

    def packed(stack):
        if request.param == "xla":
            return stack.swapaxes(1, 2)
        return backend.pack(jnp.asarray(np.concatenate(stack)), jnp.float32)

    @jax.jit
    def run(x, router, gate_up, down, used):
        router = Router(router, PER_TOKEN, renormalises=True)
        return backend.mix_experts(x, x, router, gate_up, down, "silu", used)

    def mixed(x=X, router=ROUTER, gate_up=GATE_UP, used=ROWS):
        return np.asarray(run(x, router, packed(gate_up), packed(DOWN), used))[:used]

    return mixed


@pytest.mark.parametrize("router", [ROUTER, ROUTER * 100, ROUTER * 0], ids=["", "sharp", "tied"])
def test_no_token_is_dropped_however_many_choose_an_expert(mixed, router):
    expected = [by_hand(x, router) for x in X]
    np.testing.assert_allclose(mixed(router=router), expected, atol=2e-4)


@pytest.mark.parametrize("used", [0, 1, 7])
def test_padding_changes_nothing_whatever_it_holds(mixed, used):
    """vllm 39391."""
    x = np.where(np.arange(ROWS)[:, None] < used, X, np.nan)
    np.testing.assert_array_equal(mixed(x, used=used), mixed()[:used])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_token_that_is_not_finite_fails_alone(mixed, value):
    """tokenspeed 1461."""
    found = mixed(np.where(np.arange(ROWS)[:, None] == 3, value, X))
    assert np.isnan(found[3]).all()
    np.testing.assert_array_equal(np.delete(found, 3, 0), np.delete(mixed(), 3, 0))


def test_an_expert_that_is_not_chosen_does_not_count(mixed):
    spoilt = GATE_UP.copy()
    spoilt[np.argsort(ROUTER @ X[0])[:-PER_TOKEN]] = np.nan
    np.testing.assert_array_equal(mixed(gate_up=spoilt, used=1), mixed(used=1))


def test_padding_is_never_routed():
    """Megatron-LM 5542."""

    def count_rows(rows, counts):
        return jnp.full_like(rows, counts.sum())

    run = jax.jit(lambda x: mix(x, x, Router(ROUTER, PER_TOKEN, True), count_rows, 7))
    np.testing.assert_allclose(run(X)[:, 0], [7 * PER_TOKEN] * 7 + [0] * (ROWS - 7), rtol=1e-6)


@pytest.mark.parametrize(
    "family", ["granitemoe", pytest.param("gemma4_text", marks=pytest.mark.slow)]
)
def test_on_the_cpu_logits_have_the_same_bits_in_any_batch_and_any_pieces(family, tmp_path):
    model = TargetModel.open(str(write_tiny_model(tmp_path, family)))
    alone = forward(model, TOKENS[1:], cuts=(1,))[1]
    np.testing.assert_array_equal(alone, forward(model, TOKENS)[1][1:])


@pytest.mark.parametrize("family", [*WITH_EXPERTS, "gemma4_text"])
@pytest.mark.parametrize("is_original", [True, False])
def test_each_layout_that_transformers_saves_is_the_same_model(family, is_original, tmp_path):
    """vllm 36997, mlxcel 519. The fingerprint covers the config and every row of every expert."""
    folder = write_tiny_model(tmp_path / "released", family)
    load_reference(folder).save_pretrained(tmp_path / "saved", save_original_format=is_original)
    released, saved = (ModelSource.open(str(tmp_path / name)) for name in ("released", "saved"))
    assert saved.fingerprint == released.fingerprint


def test_the_last_row_of_the_last_expert_counts_in_the_fingerprint(tmp_path):
    def change(tensors):
        tensors["model.layers.0.block_sparse_moe.input_linear.weight"][-1, -1, 0] += 1

    before = ModelSource.open(str(write_tiny_model(tmp_path, "granitemoe"))).fingerprint
    edit_tensors(tmp_path, change)
    after = ModelSource.open(str(tmp_path)).fingerprint
    edit_config(tmp_path, logits_scaling=2.0)
    assert len({before, after, ModelSource.open(str(tmp_path)).fingerprint}) == 3


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("shared_expert.up_proj.weight", None, "lack .*shared_expert.up_proj"),
        ("experts.down_proj", lambda x: x[:-1], r"lack .*experts\.7\.down_proj"),
        ("experts.gate_up_proj", lambda x: x.swapaxes(1, 2).copy(), "Each expert of .* shape"),
    ],
)
def test_weights_that_are_missing_or_transposed_are_refused(name, edit, message, tmp_path):
    """sglang 38878, 1Cat-vLLM 21."""

    def change(tensors):
        tensor = tensors.pop(key := f"model.layers.1.mlp.{name}")
        tensors |= {key: edit(tensor)} if edit else {}

    edit_tensors(write_tiny_model(tmp_path, "qwen3_5_moe_text"), change)
    with pytest.raises(SpecformerError, match=message):
        TargetModel.open(str(tmp_path))


def test_a_mesh_that_cannot_split_the_experts_is_refused(tmp_path):
    write_tiny_model(tmp_path, "qwen3_moe", moe_intermediate_size=16)
    with pytest.raises(SpecformerError, match="width 16 into 3 equal parts"):
        ModelSource.open(str(tmp_path), mesh="model=3")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for blocks of 32."""
    folder = tmp_path_factory.mktemp("wide")
    return str(write_tiny_model(folder, "granitemoe", hidden_size=64, intermediate_size=64))


def quantized(folder, formats, mesh=None, stays_packed=True):
    source = ModelSource.open(folder, "float32", mesh)
    checkpoint = RandomlyQuantized(source.checkpoint, formats, stays_packed)
    return replace(source, checkpoint=checkpoint).load()


def test_quantised_experts_compute_what_their_widened_weights_do(wide):
    formats = {"down_proj": "6 bits, two levels", "experts": "5 bits, offsets"}
    expected = forward(quantized(wide, formats, stays_packed=False), TOKENS)[0][:, :, 1]
    on_a_mesh = forward(quantized(wide, formats, "data=1,model=2"), TOKENS)[0][:, :, 1]
    np.testing.assert_allclose(on_a_mesh, expected, atol=1e-4)
    # The CPU kernels round the activations to 8 bits.
    errors = forward(quantized(wide, formats), TOKENS)[0][:, :, 1] - expected
    assert 0 < np.abs(errors).max() < 0.05


@pytest.mark.parametrize(
    ("formats", "message"),
    [({"experts.1.": "4 bits"}, "different formats"), ({"experts": "reordered"}, "desc_act")],
)
def test_experts_that_cannot_be_one_matrix_are_refused(wide, formats, message):
    with pytest.raises(SpecformerError, match=message):
        quantized(wide, formats)


def test_rounding_leaves_the_router_alone(wide):
    exact, rounded = (
        TargetModel.open(wide, "bfloat16", quantization=kind).params["layer_0"]["experts"]
        for kind in (None, "q4_0")
    )
    np.testing.assert_array_equal(rounded["router"], exact["router"])
    assert count_bytes(rounded) < count_bytes(exact) / 3


def test_a_lora_on_all_but_the_experts_matches_peft(tmp_path):
    base = write_tiny_model(tmp_path / "base", "qwen3_5_moe_text")
    modules = ["q_proj", "shared_expert.up_proj", "shared_expert_gate"]
    adapter = write_adapter(tmp_path / "lora", base, target_modules=modules)
    model = TargetModel.open(str(adapter), "float32")
    assert_matches_transformers(model, load_with_peft(adapter, base))


def test_a_lora_on_the_experts_is_refused_and_not_ignored(tmp_path):
    """vllm 41754, unsloth-zoo 1250."""
    base = write_tiny_model(tmp_path / "base", "qwen3_moe")
    adapter = write_adapter(
        tmp_path / "lora", base, target_modules=["q_proj", "up_proj", "gate_proj"]
    )
    with pytest.raises(SpecformerError, match="target_parameters"):
        ModelSource.open(str(adapter))

    # As it was saved when each expert was a module.
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"target_parameters": None}))
    key = "base_model.model.model.layers.0.mlp.experts.3.up_proj.lora_A.weight"
    safetensors.numpy.save_file({key: np.ones((4, 48))}, adapter / "adapter_model.safetensors")
    with pytest.raises(SpecformerError, match=r"changes the experts \(.*experts\.3\.up_proj"):
        ModelSource.open(str(adapter))


def test_the_preset_has_the_shape_of_the_release():
    released = parse_model_config(json.loads((CONFIGS / "Qwen3-30B-A3B.json").read_text()))
    assert PRESETS["qwen3-30b-a3b"].layers == released.layers


def test_all_experts_must_fit_and_a_pass_reads_some(tmp_path, monkeypatch):
    config = ModelSource.open(str(write_tiny_model(tmp_path, "mixtral"))).config
    stored, one_expert_a_layer = matrix_weights(config), 2 * 3 * 48 * 96
    assert stored - matrix_weights(config, 1) == 2 * one_expert_a_layer
    assert stored - matrix_weights(config, 2) == one_expert_a_layer
    monkeypatch.setattr("specformer_jax.models.memory.free_bytes", lambda mesh: 2 * stored - 1)
    with pytest.raises(SpecformerError, match=r"All experts count: .* stored, and .* active"):
        ModelSource.open(str(tmp_path), "bfloat16")


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.json")), ids=lambda path: path.stem)
def test_a_released_config_calls_for_as_many_weights_as_transformers_makes(path):
    raw = json.loads(path.read_text())
    text = transformers.AutoConfig.for_model(**raw).get_text_config()
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(text)
    table = weight_table(parse_model_config(raw))
    shapes = {name: shape for weight in table for name, shape in weight.tensors.items()}
    buffers = sum(name.endswith("layer_scalar") for name in shapes)
    assert sum(map(math.prod, shapes.values())) == reference.num_parameters() + buffers
