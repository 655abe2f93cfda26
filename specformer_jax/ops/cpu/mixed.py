"""Mixed precision with a gradient, for training on a CPU.

XLA widens a bfloat16 product to float32 when an operand is transposed, as one is in every
gradient. So all three products go through the `linear` kernel.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specformer_jax.ops.cpu.backend import CpuBackend, Panels, panel_width
from specformer_jax.ops.xla import Backend, Matrix


@dataclass(frozen=True)
class MixedCpuBackend(Backend):
    def activation_dtype(self, precision: DTypeLike) -> np.dtype:
        return jnp.dtype(jnp.float32)

    def linear(
        self,
        x: Float[Array, "*rows in"],
        matrix: Matrix,
        dtype: DTypeLike,
        used: Int[Array, ""] | None = None,
    ) -> Float[Array, "*rows out"]:
        return _product(x.reshape(-1, x.shape[-1]), matrix).reshape(*x.shape[:-1], -1)


def _panels(matrix: Float[Array, "in out"] | Float[Array, "out in"], transposed: bool) -> Panels:
    """`CpuBackend.pack` inside a program."""
    order, width = -1 if transposed else 1, panel_width()
    depth, columns = matrix.shape[::order]
    bits = lax.bitcast_convert_type(matrix.astype(jnp.bfloat16), jnp.uint16)
    bits = jnp.pad(bits, [(0, depth % 2), (0, -columns % width)][::order])
    panels = jax.ShapeDtypeStruct((-(-columns // width), -(-depth // 2), width), jnp.uint32)
    return Panels(jax.ffi.ffi_call("specformer_pack", panels)(bits, transposed=transposed), columns)


def _dot(a: Float[Array, "m k"], b: Array, transposed: bool = False) -> Float[Array, "m n"]:
    a = jnp.pad(a.astype(jnp.float32), [(0, 0), (0, a.shape[1] % 2)])
    return CpuBackend(may_round=True).linear(a, _panels(b, transposed), jnp.float32)


_product = jax.custom_vjp(lambda x, matrix: _dot(x, matrix))
_product.defvjp(
    lambda x, matrix: (_dot(x, matrix), (x, matrix)),
    lambda saved, upstream: (_dot(upstream, saved[1], True), _dot(saved[0].T, upstream)),
)
