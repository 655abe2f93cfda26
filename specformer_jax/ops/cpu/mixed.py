"""Mixed precision with a gradient, for training on a CPU.

XLA widens a bfloat16 product to float32 when an operand is transposed, as one is in every
gradient, and has no quick 8-bit one. So all three products go through the kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specformer_jax.ops.backend import Backend, Matrix
from specformer_jax.ops.cpu.backend import CpuBackend, Panels, panel_width

# Of two matrices, each with the axis that is summed over.
Dot = Callable[[Array, int, Array, int], Float[Array, "m n"]]


@dataclass(frozen=True)
class MixedCpuBackend(Backend):
    in_bytes: bool = False

    def activation_dtype(self, precision: DTypeLike) -> np.dtype:
        return jnp.dtype(jnp.float32)

    def linear(
        self,
        x: Float[Array, "*rows in"],
        matrix: Matrix,
        dtype: DTypeLike,
        used: Int[Array, ""] | None = None,
    ) -> Float[Array, "*rows out"]:
        dot = _int8_dot if self.in_bytes else _bfloat16_dot
        return _product(dot, x.reshape(-1, x.shape[-1]), matrix).reshape(*x.shape[:-1], -1)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(dot: Dot, x: Float[Array, "m k"], matrix: Float[Array, "k n"]) -> Float[Array, "m n"]:
    return dot(x, 1, matrix, 0)


_product.defvjp(
    lambda dot, x, matrix: (dot(x, 1, matrix, 0), (x, matrix)),
    lambda dot, saved, upstream: (dot(upstream, 1, saved[1], 1), dot(saved[0], 0, upstream, 0)),
)


def _int8_dot(a: Array, a_axis: int, b: Array, b_axis: int) -> Float[Array, "m n"]:
    result = jax.ShapeDtypeStruct((a.shape[1 - a_axis], b.shape[1 - b_axis]), jnp.float32)
    return jax.ffi.ffi_call("specformer_byte_product", result)(
        _padded(a.astype(jnp.float32), a_axis, 4),
        _padded(b.astype(jnp.float32), b_axis, 4),
        left_axis=np.int64(a_axis),
        right_axis=np.int64(b_axis),
    )


def _bfloat16_dot(a: Array, a_axis: int, b: Array, b_axis: int) -> Float[Array, "m n"]:
    """`CpuBackend.pack` inside a program, and then its `linear`."""
    width, columns = panel_width(), b.shape[1 - b_axis]
    bits = lax.bitcast_convert_type(b.astype(jnp.bfloat16), jnp.uint16)
    bits = _padded(_padded(bits, b_axis, 2), 1 - b_axis, width)
    shape = bits.shape[1 - b_axis] // width, bits.shape[b_axis] // 2, width
    pack = jax.ffi.ffi_call("specformer_pack", jax.ShapeDtypeStruct(shape, jnp.uint32))
    panels = Panels(pack(bits, transposed=b_axis == 1), columns, bits.shape[b_axis])
    rows = _padded(jnp.moveaxis(a, a_axis, 1).astype(jnp.float32), 1, 2)
    return CpuBackend(in_bfloat16=True).linear(rows, panels, jnp.float32)


def _padded(matrix: Array, axis: int, multiple: int) -> Array:
    return jnp.pad(matrix, [(0, -n % multiple * (i == axis)) for i, n in enumerate(matrix.shape)])
