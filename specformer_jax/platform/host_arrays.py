"""NumPy arrays that XLA's CPU back end takes in place. It would copy any others."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

ALIGNMENT = 64


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def concatenate(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """A lone array is returned as it is."""
    if len(arrays) == 1:
        return arrays[0]
    shape = sum(map(len, arrays)), *arrays[0].shape[1:]
    return np.concatenate(arrays, out=aligned_empty(shape, jnp.result_type(*arrays)))
