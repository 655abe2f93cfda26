"""The shapes of some models, for timing and planning without a download."""

from collections.abc import Sequence
from pathlib import Path

import jax

from specformer_jax.models.config import ExpertsSpec, LayerSpec, ModelConfig
from specformer_jax.models.loader import ModelSource
from specformer_jax.models.mesh import MeshShape, make_mesh
from specformer_jax.models.rope import Rope


def _qwen3(width: int, mlp_width: int, layers: int, heads: int, tied: bool = False) -> ModelConfig:
    spec = LayerSpec(width, mlp_width, heads, 8, 128, rope=Rope(1e6), qk_norm=True)
    return ModelConfig(vocab_size=151_936, context=40_960, layers=(spec,) * layers, tied=tied)


_A3B = LayerSpec(
    2048, 0, 32, 4, 128, rope=Rope(1e6), qk_norm=True, experts=ExpertsSpec(128, 8, 768)
)
PAPER_MODELS: dict[str, ModelConfig] = {
    "qwen3-4b": _qwen3(width=2560, mlp_width=9728, layers=36, heads=32, tied=True),
    "qwen3-8b": _qwen3(width=4096, mlp_width=12_288, layers=36, heads=32),
    "qwen3-14b": _qwen3(width=5120, mlp_width=17_408, layers=40, heads=40),
}
PRESETS = {
    **PAPER_MODELS,
    "qwen3-30b-a3b": ModelConfig(vocab_size=151_936, context=40_960, layers=(_A3B,) * 48),
}


def random_model(
    config: ModelConfig,
    dtype: str | None = None,
    mesh: MeshShape | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> ModelSource:
    """A model of this shape with random weights, and no tokenizer."""
    placed = make_mesh(mesh, config, devices)
    return ModelSource.random("random weights", config, placed, dtype, Path("/dev/null"))
