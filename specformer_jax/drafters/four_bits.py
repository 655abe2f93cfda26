"""A drafter's matrices in four bits, which can cost a draft but never change a token."""

from specformer_jax.models.checkpoint import Checkpoint, Shape
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.quantization.rounding import RoundedCheckpoint, is_rounded
from specformer_jax.ops import Backend
from specformer_jax.ops.cpu import CpuBackend
from specformer_jax.ops.cpu.quantized import has_integer_products, in_four_bits
from specformer_jax.ops.quantized import Quantized

BITS_PER_WEIGHT = 4.5


def is_faster_in_four_bits(config: ModelConfig, backend: Backend) -> bool:
    """It takes integer products. Weights that are quantised already have too little to gain."""
    return isinstance(backend, CpuBackend) and has_integer_products() and not config.bits_per_weight


class FourBitCheckpoint(RoundedCheckpoint):
    """Q4_0, or a closer fit of the same size where the CPU kernels are at hand to make it."""

    def __init__(self, base: Checkpoint, backend: Backend) -> None:
        super().__init__(base, "q4_0")
        self._has_kernels = isinstance(backend, CpuBackend)

    def read_quantized(self, name: str, shape: Shape, rows: slice) -> Quantized | None:
        if not (self._has_kernels and is_rounded(name, shape)):
            return super().read_quantized(name, shape, rows)
        return in_four_bits(self.base.read(name, shape, (rows,)))
