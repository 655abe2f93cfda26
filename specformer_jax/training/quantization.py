"""A run in 8 bits: the head learns so, and the target may write the corpus and teach so.

Its rounding can make a head a little worse, but never a token wrong: decoding does not use it.
"""

from functools import cached_property

import jax
from jaxtyping import Array, PyTree

from specformer_jax.drafters.placement import place_weights
from specformer_jax.errors import SpecformerError
from specformer_jax.models.compute import Compute
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.weights import loading_order
from specformer_jax.ops.cpu import CpuBackend, load_kernels
from specformer_jax.ops.cpu.mixed import MixedCpuBackend


class Int8Model(TargetModel):
    def describe_devices(self) -> str:
        return f"{super().describe_devices()}, quantised to int8"

    @cached_property
    def params(self) -> PyTree[Array]:
        # A target's matrices are sharded on two axes, so their scales need two as well.
        return jax.tree.map_with_path(
            lambda path, x: x[None] if path[-1] == jax.tree_util.GetAttrKey("scales") else x,
            place_weights(self, self.checkpoint, loading_order(self.config), self.compute),
        )


def quantised(model: TargetModel, quantization: str | None) -> TargetModel:
    """The target model as a run with that key uses it."""
    if quantization and not isinstance(model.compute.backend, CpuBackend):
        raise SpecformerError(
            f"quantization={quantization} needs the CPU kernels, and this run is on "
            f"{model.describe_devices()}. Set quantization=null."
        )
    if quantization != "int8":
        return model
    return Int8Model(**{name: getattr(model, name) for name in model.__dataclass_fields__})


def int8_head_compute(model: TargetModel) -> Compute:
    has_bytes = bool(load_kernels().byte_weight_offset())
    return Compute(MixedCpuBackend(in_bytes=has_bytes), model.compute.precision)
