"""Memory for packed weights, one matrix after another.

NumPy asks the system for huge pages only for large arrays, and reading weights through them is
faster.
"""

import math
import threading

import numpy as np

from specformer_jax.platform.host_arrays import ALIGNMENT, aligned_empty

BLOCK_BYTES = 64 * 2**20


class Arena:
    """A block is freed with the last array in it."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            if len(self._rest) < size:
                self._rest = aligned_empty((max(size, BLOCK_BYTES),), self._rest.dtype)
            taken, self._rest = self._rest[:size], self._rest[size + -size % ALIGNMENT :]
        return taken.view(dtype).reshape(shape)


ARENA = Arena()
