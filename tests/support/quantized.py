"""Random quantised matrices, and checkpoints that hold them."""

import zlib
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from specformer_jax.models.checkpoint import Checkpoint
from specformer_jax.ops.quantized import Quantized

FORMATS = {
    "4 bits": {"bits": 4, "block": 32},
    "5 bits, offsets": {"bits": 5, "block": 32, "has_offsets": True},
    "4 bits, two levels": {"bits": 4, "block": 64, "group": 32, "has_offsets": True},
    "6 bits, two levels": {"bits": 6, "block": 64, "group": 16},
    "8 bits by column": {"bits": 8},
    "FP8 by block": {"bits": 8, "block": 128, "is_float": True},
    "reordered": {"bits": 4, "block": 32, "has_offsets": True, "is_reordered": True},
}


def random_quantized(
    shape,
    bits,
    block=None,
    group=None,
    has_offsets=False,
    is_float=False,
    is_reordered=False,
    seed=0,
):
    """Its rows have a norm of about 1."""
    rng, (outputs, inputs) = np.random.default_rng(seed), shape
    block, zero = block or inputs, 0 if is_float else 2 ** (bits - 1)
    codes = rng.integers(0, 2**bits, shape, np.uint8)
    if is_float:
        codes = rng.normal(0, 70, shape).astype(jnp.float8_e4m3fn)
    unit = 2 / 2 ** (bits - 1) / inputs**0.5 / (4 if group else 1)
    scales = (rng.uniform(0.5, 1.5, (outputs, -(-inputs // block))) * unit).astype(np.float16)
    matrix = Quantized(codes, bits, block, scales, scales[::-1] if has_offsets else None, zero)
    if group:
        steps = rng.integers(-7, 8, (outputs, inputs // group), np.int8)
        matrix = replace(matrix, group_scales=steps)
        matrix = replace(matrix, group_offsets=steps[::-1] if has_offsets else None)
    return replace(matrix, order=rng.permutation(inputs) if is_reordered else None)


class RandomlyQuantized(Checkpoint):
    """`base` with random matrices. `formats` maps parts of their names to keys of FORMATS."""

    def __init__(self, base, formats, stays_packed=True):
        self.base, self.formats, self.stays_packed = base, formats, stays_packed

    def __contains__(self, name):
        return name in self.base

    def read(self, name, shape, part):
        matrix = self._matrix(name, shape)
        return matrix.widened()[part] if matrix else self.base.read(name, shape, part)

    def read_quantized(self, name, shape, rows):
        matrix = self._matrix(name, shape)
        return matrix.rows(rows) if matrix and self.stays_packed else None

    def _matrix(self, name, shape):
        for part, kind in self.formats.items():
            if part in name and len(shape) == 2:
                return random_quantized(shape, **FORMATS[kind], seed=zlib.crc32(name.encode()))
        return None
