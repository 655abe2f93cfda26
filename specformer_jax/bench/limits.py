"""What one device can do at best, and what that allows speculation to gain."""

import functools
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from specformer_jax.models.loader import ModelSource
from specformer_jax.models.memory import matrix_itemsize, matrix_weights, mean_itemsize
from specformer_jax.models.mesh import DATA

TRIES = 5
# The matrix that is read must be far larger than any cache.
CPU_SIDES = {"read": 12_288, "multiplied": 2048}
ACCELERATOR_SIDES = {"read": 32_768, "multiplied": 8192}


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops_per_second: float

    def __str__(self) -> str:
        gigabytes, gigaflops = self.bytes_per_second / 1e9, self.flops_per_second / 1e9
        return f"{gigabytes:,.1f} GB/s and {gigaflops:,.0f} GFLOP/s"


def roofline_speedup(
    limits: Limits, model: ModelSource, batch_size: int, k: float, tokens_per_step: float
) -> float:
    """If drafts and attention were free, and every pass ran at the device's limits.

    A pass reads each weight that it needs once, and spends two FLOPs for each token that uses it.
    """
    config, rows = model.config, batch_size / model.mesh.shape[DATA]
    itemsize = mean_itemsize(config, matrix_itemsize(config, model.compute))

    def seconds(tokens: float) -> float:
        read = matrix_weights(config, tokens) * itemsize
        flops = 2 * matrix_weights(config, 1) * tokens
        return max(read / limits.bytes_per_second, flops / limits.flops_per_second)

    return tokens_per_step * seconds(rows) / seconds((k + 1) * rows)


def measure_limits(model: ModelSource) -> Limits:
    """From a matrix-vector product and a square one."""
    device, dtype = model.mesh.local_devices[0], model.compute.precision
    if device.platform != "cpu":
        return _limits_of(
            functools.partial(jnp.ones, dtype=dtype, device=device), ACCELERATOR_SIDES
        )
    # Either XLA or NumPy's BLAS may reach only half of what the processor can do.
    tries = [_limits_of(functools.partial(x.ones, dtype=np.float32), CPU_SIDES) for x in (jnp, np)]
    return Limits(max(t.bytes_per_second for t in tries), max(t.flops_per_second for t in tries))


def _limits_of(ones: Callable[..., np.ndarray | jax.Array], sides: Mapping[str, int]) -> Limits:
    matrix, square = (ones((side, side)) for side in sides.values())
    return Limits(
        matrix.nbytes / _best_seconds(matrix, ones(len(matrix))),
        2 * len(square) ** 3 / _best_seconds(square, ones(square.shape)),
    )


def _best_seconds(left: np.ndarray | jax.Array, right: np.ndarray | jax.Array) -> float:
    return min(timeit.repeat(lambda: jax.block_until_ready(left @ right), number=1, repeat=TRIES))
