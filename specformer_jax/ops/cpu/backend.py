"""The Python side of the CPU kernels: layouts and calls."""

import ctypes
import functools
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Sharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped, UInt32

from specformer_jax.ops.cache import KVCache, Span
from specformer_jax.ops.cpu.arena import ARENA
from specformer_jax.ops.cpu.build import load_kernels
from specformer_jax.ops.rope import Rotation
from specformer_jax.ops.xla import Backend, Matrix


@struct.dataclass
class Panels:
    """A matrix cut into strips of columns, each contiguous in memory. See matmul.h."""

    data: Shaped[Array, "panel depth column"]
    columns: int = struct.field(pytree_node=False)
    # Only with 8-bit weights: each column's unit. See rough.h.
    scales: Float[Array, " columns"] | None = None


class LayerWeights(NamedTuple):
    """In the order of layer.h. None stands for a vector that the model lacks."""

    # For qkv, out, gate_up and down.
    matrices: list[Panels]
    biases: list[Float[Array, " out"] | None]
    # Of the norms before attention and the MLP, then those of queries and keys.
    scales: list[Float[Array, " dim"] | None]


@dataclass(frozen=True)
class CpuBackend(Backend):
    """A row's result never depends on the rest of its batch.

    Activations are always float32. `may_round` makes the cache bfloat16, and the inputs of matrix
    products too where the processor is faster for it.
    """

    name: ClassVar[str] = "CPU kernels"
    may_round: bool = False

    def compiler_options(self) -> dict[str, Any]:
        # YNNPACK would wake XLA's own threads, which then take the cores from the kernels'.
        return _if_known("xla_cpu_experimental_ynn_fusion_type", "")

    def activation_dtype(self, precision: DTypeLike) -> np.dtype:
        return jnp.dtype(jnp.float32)

    def embed(
        self, table: Array, tokens: Int[Array, "*shape"], dtype: DTypeLike
    ) -> Float[Array, "*shape width"]:
        return _call("embed", (*tokens.shape, table.shape[1]), table, tokens.astype(jnp.int32))

    def pack(self, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Matrix:
        # bfloat16 stays as stored, which halves the traffic. Nothing wider is rounded unasked.
        paired = (self.may_round or matrix.dtype == jnp.bfloat16) and matrix.shape[1] % 2 == 0
        words = np.ascontiguousarray(matrix, jnp.bfloat16 if paired else np.float32)
        return _as_panels(words.view(np.uint32 if paired else np.float32), matrix.sharding)

    def pack_roughly(self, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Matrix:
        offset = load_kernels().byte_weight_offset()
        if matrix.shape[1] % 4 or not offset:
            return self.pack(matrix, dtype)
        weights = np.array(matrix, np.float32, order="C")
        scales = np.maximum(np.abs(weights).max(axis=1), np.finfo(np.float32).eps) / (offset - 1)
        weights /= scales[:, None]
        weights += offset + 0.5
        quads = weights.astype(np.uint8).view(np.int32)
        panels = _as_panels(quads, matrix.sharding)
        return replace(panels, scales=jax.device_put(scales, matrix.sharding))

    def linear(
        self, x: Float[Array, "*rows in"], matrix: Matrix, dtype: DTypeLike
    ) -> Float[Array, "*rows out"]:
        if not isinstance(matrix, Panels):
            return super().linear(x, matrix, dtype)
        shape = (*x.shape[:-1], matrix.columns)
        if matrix.scales is not None:
            return _call("rough_linear", shape, x, matrix.data, matrix.scales)
        return _call("linear", shape, x, matrix.data, may_round=self.may_round)

    def rms_norm(
        self, x: Float[Array, "... dim"], scale: Float[Array, "... dim"], epsilon: float
    ) -> Float[Array, "... dim"]:
        return _call("rms_norm", x.shape, x, scale, epsilon=np.float32(epsilon))

    def rotate(
        self, x: Float[Array, "*time heads dim"], by: Rotation
    ) -> Float[Array, "*time heads dim"]:
        return _call(
            "rotate", x.shape, x, *(jnp.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:])) for a in by)
        )

    def swiglu(self, gate_up: Float[Array, "*rows 2*hidden"]) -> Float[Array, "*rows hidden"]:
        return _call("swiglu", (*gate_up.shape[:-1], gate_up.shape[-1] // 2), gate_up)

    def new_cache(self, slots: int, length: int, heads: int, dim: int, dtype: DTypeLike) -> KVCache:
        # Both are panels, so that attention is two products of the kind that `linear` does.
        width = panel_width()
        key_panels, value_panels = -(-length // width), -(-dim // width)
        word, per_word = (jnp.uint32, 2) if self.may_round else (jnp.float32, 1)
        return KVCache(
            jnp.zeros((slots, heads, key_panels, dim // per_word, width), word),
            jnp.zeros((slots, heads, value_panels, key_panels * width // per_word, width), word),
        )

    def write(
        self,
        cache: KVCache,
        keys: Float[Array, "batch time kv_heads dim"],
        values: Float[Array, "batch time kv_heads dim"],
        span: Span,
    ) -> KVCache:
        stored = (cache.keys, cache.values)
        call = jax.ffi.ffi_call(
            "specformer_write",
            [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in stored],
            input_output_aliases={0: 0, 1: 1},
        )
        new_keys, new_values = call(*stored, keys, values, cache.slot_of_each_row(), span.start)
        return replace(cache, keys=new_keys, values=new_values)

    def attend(
        self, queries: Float[Array, "batch time heads dim"], cache: KVCache, span: Span
    ) -> Float[Array, "batch time heads dim"]:
        where = cache.slot_of_each_row(), span.start, span.first
        return _call("attend", queries.shape, queries, cache.keys, cache.values, *where)

    def decoder_layer(
        self,
        weights: LayerWeights,
        epsilon: float,
        x: Float[Array, "batch time width"],
        rotation: Rotation,
        cache: KVCache,
        span: Span,
    ) -> tuple[Float[Array, "batch time width"], KVCache]:
        """Tokens that the span does not want cost nothing, and give zeros."""
        (batch, time, _), absent = x.shape, np.zeros(0, np.float32)
        arrays = (cache.keys, cache.values, x)
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
        call = jax.ffi.ffi_call("specformer_layer", shapes, input_output_aliases={0: 0, 1: 1})
        keys, values, y = call(
            *arrays,
            *rotation,
            cache.slot_of_each_row(),
            span.start,
            span.first,
            np.full(batch, time, np.int32) if span.wanted is None else span.wanted,
            *(matrix.data for matrix in weights.matrices),
            *(absent if vector is None else vector for vector in weights.biases + weights.scales),
            qkv_width=np.int64(weights.matrices[0].columns),
            epsilon=np.float32(epsilon),
            may_round=self.may_round,
        )
        return y, replace(cache, keys=keys, values=values)

    def sample(
        self,
        logits: Float[Array, "*rows columns"],
        tokens: Int[Array, "*#rows columns"],
        settings: Float[Array, "*rows 4"],
        keys: UInt32[Array, "*rows 2"],
    ) -> Int[Array, "*rows"]:
        """`settings` holds the temperature, top-k, top-p and min-p. See sample.h."""
        result = jax.ShapeDtypeStruct(logits.shape[:-1], jnp.int32)
        return jax.ffi.ffi_call("specformer_sample", result)(logits, tokens, settings, keys)


@functools.cache
def _if_known(option: str, value: str) -> dict[str, Any]:
    """XLA renames its experimental options, and refuses one that it does not know."""
    try:
        jax.jit(lambda: None).lower().compile({option: value})
    except (jax.errors.JaxRuntimeError, ValueError):
        return {}
    return {option: value}


def _as_panels(words: Shaped[np.ndarray, "columns depth"], sharding: Sharding) -> Panels:
    (columns, depth), width = words.shape, panel_width()
    panels = ARENA.empty((-(-columns // width), depth, width), words.dtype)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (words, panels))
    load_kernels().pack_panels(*pointers, columns, depth)
    return Panels(jax.device_put(panels, sharding, may_alias=True), columns)


def _call(kernel: str, shape: tuple[int, ...], *arguments: Array, **attributes: object) -> Array:
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.ffi.ffi_call(f"specformer_{kernel}", result)(*arguments, **attributes)


def panel_width() -> int:
    return load_kernels().panel_width()
