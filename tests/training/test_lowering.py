"""The Qwen3 configs' steps lower for accelerators that are not here."""

import json
from dataclasses import replace

import jax
import pytest

from benchmarks.compilers.programs import Steps
from benchmarks.compilers.tpu import CONFIGS, K
from specformer_jax.models.families.registry import parse_model_config
from specformer_jax.models.mesh import make_mesh
from specformer_jax.models.presets import PAPER_MODELS, PRESETS
from specformer_jax.ops import Backend
from specformer_jax.ops.grouped import GatheredProduct
from specformer_jax.ops.select import kernels_for
from specformer_jax.training.config import load_train_config

slow = pytest.mark.slow
GEMMA_4 = CONFIGS.parent / "tests/models/configs/gemma-4-26B-A4B-it.json"


def steps_of(name, layers, backend):
    config, model = load_train_config(CONFIGS / f"{name}.yaml"), PRESETS[name]
    model = replace(model, layers=model.layers[: layers or None])
    return Steps(config, model, make_mesh(config.mesh, model, jax.devices("cpu")), backend, 34e9)


@pytest.mark.parametrize(
    ("name", "layers"),
    [("qwen3-8b", 2), *(pytest.param(n, None, marks=slow) for n in PAPER_MODELS)],
)
def test_the_steps_lower_for_cuda_with_xla_attention(name, layers):
    steps = steps_of(name, layers, Backend())
    teacher = steps.teacher()
    for traced in (teacher, steps.student(teacher.out_info), steps.decode(128, K)):
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert "all_reduce" in text
        assert "specformer_" not in text  # The CPU kernels' prefix.


def test_the_pallas_kernels_lower_for_a_tpu(posing_as_tpu):
    steps = steps_of("qwen3-14b", 2, kernels_for("tpu", "bfloat16"))
    for traced in (steps.teacher(), steps.prefill(128), steps.decode(128, K)):
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@slow
@pytest.mark.parametrize(("platform", "kernel"), [("tpu", "tpu_custom_call"), ("cuda", "cudnn")])
def test_experts_and_heads_of_512_lower(platform, kernel, posing_as_tpu):
    model = parse_model_config(json.loads(GEMMA_4.read_text()))
    model = replace(model, layers=model.layers[4:6])
    backend = kernels_for(platform, "bfloat16")
    if platform == "cuda":  # Mosaic GPU's kernel takes CUDA to lower.
        backend = replace(backend, grouped=GatheredProduct())
    config = load_train_config(CONFIGS / "qwen3-30b-a3b.yaml")
    steps = Steps(
        config, model, make_mesh(config.mesh, model, jax.devices("cpu")[:2]), backend, 34e9
    )
    assert kernel in steps.decode(16, K).lower(lowering_platforms=(platform,)).as_text()
