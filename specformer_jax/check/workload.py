"""The model and the settings that the check runs, sized to the devices."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax

from specformer_jax.errors import SpecformerError
from specformer_jax.models.config import LayerSpec, ModelConfig
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.mesh import model_axes
from specformer_jax.models.presets import PRESETS, random_model
from specformer_jax.training.config import TrainConfig, load_train_config
from specformer_jax.training.planning.cost_model import CostModel

BATCH_SIZES = (1, 32, 128)
# Compiling takes time by the layer, and a few show as much as all, except in time and memory.
FEW_LAYERS = 4
# Of a device's free memory.
MEMORY_SHARE = 0.9

TINY = "tiny"
# The largest first.
MODELS = {
    "qwen3-8b": PRESETS["qwen3-8b"],
    "qwen3-4b": PRESETS["qwen3-4b"],
    "smollm2-135m": ModelConfig(49_152, 8192, (LayerSpec(576, 1536, 9, 3, 64),) * 30, tied=True),
    TINY: ModelConfig(512, 1024, (LayerSpec(128, 256, 4, 2, 64, qk_norm=True),) * 2),
}


@dataclass(frozen=True)
class Workload:
    name: str
    config: TrainConfig
    batch_sizes: Sequence[int] = BATCH_SIZES

    @classmethod
    def of(cls, name: str, platform: str, devices: int, shards: int) -> "Workload":
        """`devices` are those of all hosts, and `shards` is the model axis."""
        model, (packs, pack) = MODELS[name], (2, 256) if name == TINY else (8, 2048)
        settings = {
            "model": name,
            "output_dir": "unused",
            "dtype": "float32" if platform == "cpu" else "bfloat16",
            "mesh": f"model={shards}",
            "data.batch_size": max(BATCH_SIZES),
            "data.max_length": pack // 4,
            "data.validation_prompts": 1,
            "head.depth": 4,
            "head.vocabulary": min(32_768, model.vocab_size // 2),
            "head.chooser_width": min(1024, model.width),
            "train.steps": 100,
            "train.warmup": 0,
            "train.learning_rate": 5e-4,
            "train.batch_size": packs + -packs % devices,
            "train.pack_length": pack,
            "train.slice_length": pack // 8,
        }
        return cls(name, load_train_config(None, [f"{k}={v}" for k, v in settings.items()]))

    @classmethod
    def largest(cls, platform: str, devices: int, hosts: int, free: float) -> "Workload":
        """That fits `free` bytes a device. On a CPU, where time runs out first, the tiny one."""
        for name in [TINY] if platform == "cpu" else MODELS:
            axes = [n for n in model_axes(MODELS[name]) if devices // hosts % n == 0]
            for shards in axes[1:] or axes:  # Split if possible, since that has more to go wrong.
                workload = cls.of(name, platform, devices, shards)
                with contextlib.suppress(SpecformerError):
                    costs = CostModel.on_chips(workload.config, workload.whole, devices, hosts)
                    costs.check(MEMORY_SHARE * free)
                    return workload
        raise SpecformerError(
            f"A device has only {free / 1e9:.2f} GB free, which is too little for the check. "
            "Stop the other programs that use it."
        )

    @property
    def whole(self) -> ModelConfig:
        return MODELS[self.name]

    @property
    def shallow(self) -> ModelConfig:
        return replace(self.whole, layers=self.whole.layers[:FEW_LAYERS])

    @property
    def context(self) -> int:
        """Tokens in each row of a timed step, and in each sequence that the head learns from."""
        return self.config.data.max_length

    def load(self, model: ModelConfig, devices: Sequence[jax.Device] | None = None) -> TargetModel:
        """On this host's devices, unless others are named."""
        return random_model(model, self.config.dtype, self.config.mesh, devices).load()
