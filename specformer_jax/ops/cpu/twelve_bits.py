"""Lays bfloat16 matrices out in twelve bits a weight. twelve_bits.h describes the layout."""

import numpy as np
from jaxtyping import BFloat16, Float32, UInt16

from specformer_jax.ops.cpu.arena import ARENA
from specformer_jax.ops.cpu.build import load_kernels, pointer_to

# With the scales, and the room for the smallest weights.
TWELVE_BIT_ITEMSIZE = 1.54


def in_twelve_bits(
    matrix: BFloat16[np.ndarray, "out in"],
) -> tuple[UInt16[np.ndarray, "panel line word"], Float32[np.ndarray, "panel scales"]] | None:
    """None if too many weights are far below their column's largest, as in a pruned model."""
    kernels, (columns, inputs) = load_kernels(), matrix.shape
    width = kernels.panel_width()
    count = -(-columns // width)
    scales = np.zeros((count, kernels.panel_scales_size(inputs)), np.float32)
    weights = pointer_to(matrix), pointer_to(scales)
    if inputs % 4 or not kernels.find_panel_scales(*weights, columns, inputs):
        return None
    panels = ARENA.empty((count, inputs // 4, 3 * width), np.dtype(np.uint16))
    kernels.pack_twelve_bits(*weights, pointer_to(panels), columns, inputs)
    kept = ARENA.empty(scales.shape, scales.dtype)
    kept[:] = scales
    return panels, kept
