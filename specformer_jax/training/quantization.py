"""A run in 8 bits: the target writes the corpus and teaches so, and the head learns so.

Its rounding can make a head a little worse, but never a token wrong: decoding does not use it.
"""

from functools import cached_property

import jax
from jaxtyping import Array, PyTree

from specformer_jax.drafters.placement import place_weights
from specformer_jax.errors import SpecformerError
from specformer_jax.models.compute import Compute
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.weights import weight_table
from specformer_jax.ops.cpu import CpuBackend, load_kernels
from specformer_jax.ops.cpu.mixed import MixedCpuBackend


class Int8Model(TargetModel):
    @classmethod
    def of(cls, model: TargetModel) -> "Int8Model":
        if not isinstance(model.compute.backend, CpuBackend):
            raise SpecformerError(
                "quantization=int8 needs the CPU kernels, and this run is on "
                f"{model.describe_devices()}. Set quantization=null."
            )
        return cls(**{name: getattr(model, name) for name in cls.__dataclass_fields__})

    @property
    def head_compute(self) -> Compute:
        """For a head in training."""
        has_bytes = bool(load_kernels().byte_weight_offset())
        return Compute(MixedCpuBackend(in_bytes=has_bytes), self.compute.precision)

    def describe_devices(self) -> str:
        return f"{super().describe_devices()}, quantised to int8"

    @cached_property
    def params(self) -> PyTree[Array]:
        weights = ((x, x.read_shard(self.checkpoint, 0, 1)) for x in weight_table(self.config))
        # A target's matrices are sharded on two axes, so their scales need two as well.
        return jax.tree.map_with_path(
            lambda path, x: x[None] if path[-1] == jax.tree_util.GetAttrKey("scales") else x,
            place_weights(self, weights, self.compute),
        )
