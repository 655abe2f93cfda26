"""Lays quantised matrices out for the CPU kernels. quantized.h describes the layout."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8

from specformer_jax.ops.cpu.arena import ARENA
from specformer_jax.ops.cpu.build import load_kernels, pointer_to
from specformer_jax.ops.quantized import Quantized
from specformer_jax.platform.host_arrays import ALIGNMENT

# So many activations share a scale.
GROUP = 32
WIDTHS = 4, 5, 6, 8


class Part(NamedTuple):
    start: int
    columns: int
    inputs: int
    block: int
    bits: int
    zero: int
    is_float8: bool
    scale_bytes: int
    has_offsets: bool
    group_scales: int
    group_offsets: int

    @classmethod
    def of(cls, matrix: Quantized) -> "Part":
        columns, inputs = matrix.shape
        multipliers = GROUP // matrix.group
        return cls(
            start=0,
            columns=columns,
            inputs=inputs,
            block=matrix.block,
            bits=matrix.bits,
            zero=matrix.zero,
            is_float8=not matrix.is_integer,
            scale_bytes=matrix.scales.itemsize,
            has_offsets=matrix.offsets is not None,
            group_scales=0 if matrix.group_scales is None else multipliers,
            group_offsets=0 if matrix.group_offsets is None else multipliers,
        )

    def as_struct(self) -> ctypes.Array:
        return (ctypes.c_int64 * len(self))(*self)

    def count_bytes(self) -> int:
        count = load_kernels().quantized_bytes
        count.restype = ctypes.c_int64
        return count(self.as_struct())


def has_integer_products() -> bool:
    """Without them, each product widens its weights first."""
    return bool(load_kernels().byte_weight_offset())


def suits_kernels(matrix: Quantized) -> bool:
    if matrix.shape[1] % GROUP or matrix.block % GROUP or matrix.bits not in WIDTHS:
        return False
    if not matrix.is_integer:
        return matrix.offsets is None and matrix.group_scales is None
    if matrix.group_scales is None:
        return True
    return matrix.group == GROUP or (matrix.group, matrix.bits) == (GROUP // 2, 6)


def as_quantized_panels(matrices: Sequence[Quantized]) -> UInt8[np.ndarray, " bytes"]:
    """The matrices are joined along their outputs."""
    kernels, parts = load_kernels(), list[Part]()
    header_bytes = 8 * (2 + len(Part._fields) * len(matrices))
    size = header_bytes + -header_bytes % ALIGNMENT
    for matrix in matrices:
        parts.append(Part.of(matrix)._replace(start=size))
        size += parts[-1].count_bytes()
    packed = ARENA.empty((size,), np.dtype(np.uint8))
    panels = sum(-(-part.columns // kernels.panel_width()) for part in parts)
    packed[:header_bytes].view(np.int64)[:] = [len(parts), panels, *np.ravel(parts)]
    for m, part in zip(matrices, parts, strict=True):
        fields = m.codes, m.scales, m.offsets, m.group_scales, m.group_offsets
        arrays = [None if x is None else np.ascontiguousarray(x) for x in fields]
        kernels.pack_quantized(part.as_struct(), *map(pointer_to, [*arrays, packed[part.start :]]))
    return packed


def in_four_bits(matrix: Float[np.ndarray, "out in"]) -> Quantized:
    """For a drafter. The inputs must be a multiple of `GROUP`. See four_bits.h."""
    (rows, inputs), weights = matrix.shape, np.ascontiguousarray(matrix, jnp.bfloat16)
    codes = np.empty((rows, inputs), np.uint8)
    scales, offsets = np.empty((2, rows, 1), np.float32)
    group_scales, group_offsets = np.empty((2, rows, inputs // GROUP), np.int8)
    arrays = weights, codes, scales, offsets, group_scales, group_offsets
    load_kernels().round_rows(*map(pointer_to, arrays), rows, inputs)
    return Quantized(codes, 4, inputs, scales, offsets, 0, group_scales, group_offsets)
