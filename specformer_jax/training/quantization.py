"""A run in 8 bits: the head learns so, and the target may write the corpus and teach so.

Its rounding can make a head a little worse, but never a token wrong: decoding does not use it.
"""

from dataclasses import replace

from specformer_jax.distill.config import DistillConfig
from specformer_jax.errors import SpecformerError
from specformer_jax.models.compute import Compute
from specformer_jax.models.loader import ModelSource
from specformer_jax.ops.cpu import CpuBackend, load_kernels
from specformer_jax.ops.cpu.mixed import MixedCpuBackend


def quantised(model: ModelSource, config: DistillConfig) -> ModelSource:
    """The target model as a run with its `quantization` uses it."""
    if config.trains_in_int8 and not isinstance(model.compute.backend, CpuBackend):
        raise SpecformerError(
            f"quantization={config.quantization} needs the CPU kernels, and this run is on "
            f"{model.describe_devices()}. Set quantization=null."
        )
    return replace(model, in_int8=config.quantization == "int8")


def int8_head_compute(model: ModelSource) -> Compute:
    has_bytes = bool(load_kernels().byte_weight_offset())
    return Compute(MixedCpuBackend(in_bytes=has_bytes), model.compute.precision)
