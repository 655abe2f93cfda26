"""The Python side of the CPU kernels: layouts and calls."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Sharding
from jax.stages import Compiled, Lowered
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from specformer_jax.ops.backend import (
    Activation,
    Backend,
    FusedLayer,
    Joined,
    LayerWeights,
    Matrix,
    Reordered,
)
from specformer_jax.ops.cache import KVCache
from specformer_jax.ops.cpu.arena import ARENA
from specformer_jax.ops.cpu.attention import CpuAttention
from specformer_jax.ops.cpu.build import load_kernels, pointer_to
from specformer_jax.ops.cpu.quantized import as_quantized_panels, suits_kernels
from specformer_jax.ops.cpu.twelve_bits import TWELVE_BIT_ITEMSIZE, in_twelve_bits
from specformer_jax.ops.experts import Router
from specformer_jax.ops.flat_batch import AttentionMetadata
from specformer_jax.ops.quantized import Quantized
from specformer_jax.ops.rope import Rotation

VNNI_WEIGHT_OFFSET = 128
ROWS_ROUNDED_AT_ONCE = 128


@struct.dataclass
class Panels:
    """A matrix cut into strips of columns, each contiguous in memory. See matmul.h.

    Its data may also be a plain table, or a quantised matrix's stream of bytes.
    """

    data: Shaped[Array, "panel depth column"]
    columns: int = struct.field(pytree_node=False)
    inputs: int = struct.field(pytree_node=False)
    # With 8 bits, each column's unit (int8.h). With 12, the `PanelScales` of twelve_bits.h.
    scales: Float[Array, "panel scales"] | None = None
    # Only with a LoRA: its A, the panels of its B, and their starts. See low_rank.h.
    update: tuple[Array, ...] = ()
    # Only of an LM head: the same in 8 bits. See argmax.h.
    int8_copy: "Panels | None" = None

    @property
    def operands(self) -> tuple[Array, Array]:
        return self.data, _or_empty(self.scales)


@dataclass(frozen=True)
class CpuBackend(Backend):
    """A row's result never depends on the rest of its batch.

    Activations are always float32. `in_bfloat16` rounds the weights and the cache, and the inputs
    of matrix products too where the processor is faster for it.
    """

    attention: CpuAttention = field(init=False)
    allocates_lazily: ClassVar[bool] = True
    skips_padding: ClassVar[bool] = True
    is_batch_invariant: ClassVar[bool] = True
    in_bfloat16: bool = False
    caches_float16: bool = False

    def __post_init__(self) -> None:
        if self.in_bfloat16:
            attention = CpuAttention("bfloat16")
        else:
            attention = CpuAttention("float16" if self.caches_float16 else "float32")
        object.__setattr__(self, "attention", attention)

    def compile(self, program: Lowered, has_large_loops: bool) -> Compiled:
        # Waking XLA's threads costs more than they save on a small loop.
        unsplit = (
            {} if has_large_loops else {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
        )
        return program.compile(_compiler_options() | unsplit)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        # With no side effect, XLA would make one of two such arrays by copying the other.
        result = jax.ShapeDtypeStruct(shape, dtype)
        return jax.ffi.ffi_call("specformer_zeros", result, has_side_effect=True)()

    def fused_layer(self, weights: LayerWeights) -> FusedLayer | None:
        if all(isinstance(matrix, Panels) for matrix in weights.matrices):
            return partial(self._decoder_layer, weights)
        return None

    @property
    def fused_sampler(self) -> Callable[..., tuple[Array, Array]] | None:
        return self._sample

    def bfloat16_itemsize(self, dtype: DTypeLike) -> float:
        return TWELVE_BIT_ITEMSIZE if self._reads_twelve_bits else 2

    @property
    def _reads_twelve_bits(self) -> bool:
        return not self.in_bfloat16 and bool(load_kernels().has_twelve_bits())

    def for_drafts(self) -> Backend:
        return replace(self, in_bfloat16=True)

    def for_quantized_model(self) -> Backend:
        """A cache of float32 would soon outweigh its weights, for precision that it cannot use."""
        return replace(self, caches_float16=True)

    def activation_dtype(self, precision: DTypeLike) -> np.dtype:
        return jnp.dtype(jnp.float32)

    def embed(
        self, table: Matrix, tokens: Int[Array, "*shape"], dtype: DTypeLike
    ) -> Float[Array, "*shape width"]:
        if not isinstance(table, Panels):
            table = Panels(table, len(table), table.shape[1])
        arguments = *table.operands, tokens.astype(jnp.int32)
        return _call("embed", (*tokens.shape, table.inputs), *arguments)

    def pack(self, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Matrix:
        # bfloat16 is never widened, which would double the traffic. Nothing is rounded unasked.
        paired = (self.in_bfloat16 or matrix.dtype == jnp.bfloat16) and matrix.shape[1] % 2 == 0
        words = np.ascontiguousarray(matrix, jnp.bfloat16 if paired else np.float32)
        if paired and self._reads_twelve_bits and (arrays := in_twelve_bits(words)):
            data, scales = jax.device_put(arrays, matrix.sharding, may_alias=True)
        else:
            lines = words.view(np.uint32 if paired else np.float32)
            data, scales = _as_panels(lines, matrix.sharding), None
        return Panels(data, len(matrix), matrix.shape[1], scales)

    def pack_table(self, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Matrix:
        return self.pack(matrix, dtype)

    def pack_int8(self, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Matrix:
        offset = load_kernels().byte_weight_offset()
        if matrix.shape[1] % 4 or not offset:
            return self.pack(matrix, dtype)
        quads, scales = _in_bytes(np.asarray(matrix), offset)
        scales = np.pad(scales, (0, -len(scales) % panel_width())).reshape(-1, panel_width())
        data, units = _as_panels(quads, matrix.sharding), jax.device_put(scales, matrix.sharding)
        return Panels(data, len(matrix), matrix.shape[1], units)

    def copies_lm_head(self, width: int) -> bool:
        """Without VNNI, two products of bytes are slower than one of floats."""
        return width % 4 == 0 and load_kernels().byte_weight_offset() == VNNI_WEIGHT_OFFSET

    def pack_lm_head(self, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Matrix:
        return replace(self.pack(matrix, dtype), int8_copy=self.pack_int8(matrix, dtype))

    def int8_copy_of(self, lm_head: Matrix) -> Matrix | None:
        return lm_head.int8_copy if isinstance(lm_head, Panels) else None

    def pack_quantized(self, parts: Sequence[Quantized]) -> Matrix | None:
        if not all(map(suits_kernels, parts)):
            return None
        columns = sum(part.shape[0] for part in parts)
        return Panels(as_quantized_panels(parts)[None], columns, parts[0].shape[1])  # type: ignore[arg-type]

    def add_low_rank(
        self,
        matrix: Matrix,
        a: Float[Array, "rank in"],
        b: Float[Array, "out rank"],
        dtype: DTypeLike,
    ) -> Matrix:
        if isinstance(matrix, Joined | Reordered):
            return super().add_low_rank(matrix, a, b, dtype)
        rows = np.pad(a, [(0, -len(a) % load_kernels().ranks_at_once()), (0, 0)])
        bands, starts = _bands(np.asarray(b))
        update = (
            jax.device_put(rows, a.sharding),
            _as_panels(bands, b.sharding),
            jax.device_put(starts, b.sharding),
        )
        return replace(matrix, update=update, int8_copy=None)

    def linear(
        self,
        x: Float[Array, "*rows in"],
        matrix: Matrix,
        dtype: DTypeLike,
        used: Int[Array, ""] | None = None,
    ) -> Float[Array, "*rows out"]:
        if not isinstance(matrix, Panels):
            return super().linear(x, matrix, dtype)
        arguments = x, _rows_used(x, used), *matrix.operands, *matrix.update
        return _call(
            "linear", (*x.shape[:-1], matrix.columns), *arguments, in_bfloat16=self.in_bfloat16
        )

    def linear_for_argmax(
        self,
        x: Float[Array, "*rows in"],
        matrix: Matrix,
        used: Int[Array, ""] | None,
        only_argmax: Bool[Array, ""],
    ) -> Float[Array, "*rows out"]:
        if not isinstance(matrix, Panels) or not (copy := matrix.int8_copy):
            return super().linear_for_argmax(x, matrix, used, only_argmax)
        matrices = *matrix.operands, *copy.operands
        arguments = x, _rows_used(x, used), only_argmax.astype(jnp.int32), *matrices
        shape = *x.shape[:-1], matrix.columns
        return _call("linear_for_argmax", shape, *arguments, in_bfloat16=self.in_bfloat16)

    def mix_experts(
        self,
        x: Float[Array, "tokens width"],
        routed_by: Float[Array, "tokens width"],
        router: Router,
        gate_up: Matrix,
        down: Matrix,
        activation: Activation,
        used: Int[Array, ""] | None,
    ) -> Float[Array, "tokens width"]:
        arrays, routing = _router_arguments(router)
        options = {"gelu": activation == "gelu_tanh", "in_bfloat16": self.in_bfloat16, **routing}
        arguments = x, routed_by, _rows_used(x, used), *arrays, *gate_up.operands, *down.operands
        return _call("experts", x.shape, *arguments, **options)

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

    def softmax(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
        return _call("softmax", x.shape, x)

    def swiglu(
        self, gate_up: Float[Array, "*rows 2*hidden"], activation: Activation = "silu"
    ) -> Float[Array, "*rows hidden"]:
        shape = *gate_up.shape[:-1], gate_up.shape[-1] // 2
        return _call("swiglu", shape, gate_up, gelu=activation == "gelu_tanh")

    def _sample(
        self,
        logits: Float[Array, "rows columns"],
        tokens: Int[Array, "#rows columns"],
        settings: Float[Array, "rows 4"],
        keys: UInt32[Array, "rows 2"],
        used: Int[Array, ""] | None = None,
        softness: float = 0.0,
    ) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
        """Tokens and, given a `softness`, their confidences. See sample.h."""
        results = [jax.ShapeDtypeStruct((len(logits),), t) for t in (jnp.int32, jnp.float32)]
        picked, confidence = jax.ffi.ffi_call("specformer_sample", results)(
            logits, _rows_used(logits, used), tokens, settings, keys, softness=np.float32(softness)
        )
        return picked, confidence

    def _decoder_layer(
        self,
        weights: LayerWeights,
        x: Float[Array, "tokens width"],
        rotation: Rotation,
        cache: KVCache,
        metadata: AttentionMetadata,
    ) -> tuple[Float[Array, "tokens width"], KVCache]:
        arrays = (cache.keys, cache.values, x)
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
        call = jax.ffi.ffi_call("specformer_layer", shapes, input_output_aliases={0: 0, 1: 1, 2: 2})
        units = [matrix.scales for matrix in weights.matrices]
        updates: list[Array] = []
        if any(matrix.update for matrix in weights.matrices):
            updates = [x for m in weights.matrices for x in m.update or [_or_empty(None)] * 3]
        router, routing = _router_arguments(weights.router)
        keys, values, y = call(
            *arrays,
            *rotation,
            cache.table,
            metadata.start,
            metadata.first,
            metadata.counts,
            *router,
            *(matrix.data for matrix in weights.matrices),
            *map(_or_empty, units + weights.biases + weights.scales),
            *updates,
            qkv_width=np.int64(weights.matrices[0].columns),
            epsilon=np.float32(weights.epsilon),
            gelu=weights.activation == "gelu_tanh",
            in_bfloat16=self.in_bfloat16,
            residual_scale=np.float32(weights.residual_scale),
            **routing,
        )
        return y, cache.replace(keys=keys, values=values)


@functools.cache
def _compiler_options() -> dict[str, str | bool]:
    """Those that this XLA knows, since it renames them."""
    wanted: dict[str, str | bool] = {
        # YNNPACK would wake XLA's own threads, which then take the cores from the kernels'.
        "xla_cpu_experimental_ynn_fusion_type": "",
        # So would operations that can run side by side, of which reused buffers leave fewer.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        # Little is left for XLA to run, and the older emitters compile it a quarter sooner.
        "xla_cpu_use_fusion_emitters": False,
    }
    known = {}
    for name, value in wanted.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
            jax.jit(lambda: 0).lower().compile({name: value})
            known[name] = value
    return known


def _rows_used(x: Float[Array, "*rows size"], used: Int[Array, ""] | None) -> Int[Array, ""]:
    return jnp.asarray(x.size // x.shape[-1] if used is None else used, jnp.int32)


def _or_empty(vector: Float[Array, " size"] | None) -> Float[Array, " size"]:
    return jnp.zeros(0, jnp.float32) if vector is None else vector


def _router_arguments(router: Router | None) -> tuple[list[Array], dict[str, Any]]:
    """Operands and attributes. A dense layer's router is empty."""
    router = router or Router(jnp.zeros((0, 0), jnp.float32), 0, False)
    attributes = {"per_token": np.int64(router.per_token), "renormalises": router.renormalises}
    return [router.matrix, _or_empty(router.scales)], attributes


def _as_panels(
    words: Shaped[np.ndarray, "columns depth"], sharding: Sharding
) -> Shaped[Array, "panel depth column"]:
    (columns, depth), width = words.shape, panel_width()
    panels = ARENA.empty((-(-columns // width), depth, width), words.dtype)
    load_kernels().pack_panels(pointer_to(words), pointer_to(panels), columns, depth)
    return jax.device_put(panels, sharding, may_alias=True)


def _in_bytes(
    matrix: Float[np.ndarray, "out in"], offset: int
) -> tuple[Int[np.ndarray, "out in/4"], Float[np.ndarray, " out"]]:
    """A few rows at a time, so that their floats stay in the cache."""
    codes, scales = np.empty(matrix.shape, np.uint8), np.empty(len(matrix), np.float32)
    for start in range(0, len(matrix), ROWS_ROUNDED_AT_ONCE):
        rows = slice(start, start + ROWS_ROUNDED_AT_ONCE)
        weights = matrix[rows].astype(np.float32)
        peaks = np.maximum(weights.max(axis=1), -weights.min(axis=1))
        scales[rows] = np.maximum(peaks, np.finfo(np.float32).eps) / (offset - 1)
        with np.errstate(invalid="ignore"):  # A damaged weight shows in its scale.
            weights /= scales[rows, None]
            codes[rows] = weights + (offset + 0.5)
    return codes.view(np.int32), scales


def _bands(
    b: Float[np.ndarray, "out rank"],
) -> tuple[Float[np.ndarray, "out depth"], Int[np.ndarray, "panel 1"]]:
    """Of each panel, a run of ranks outside which it is zero, and where that run starts."""
    (columns, rank), width = b.shape, panel_width()
    is_used = np.logical_or.reduceat(b != 0, np.arange(0, columns, width))
    starts, ends = is_used.argmax(axis=1), rank - is_used[:, ::-1].argmax(axis=1)
    depth = (ends - starts)[is_used.any(axis=1)].max(initial=1)
    starts = np.minimum(starts, rank - depth).astype(np.int32)[:, None]
    ranks = starts.repeat(width, axis=0)[:columns] + np.arange(depth)
    return np.ascontiguousarray(np.take_along_axis(b, ranks, axis=1)), starts


def _call(kernel: str, shape: tuple[int, ...], *arguments: Array, **attributes: object) -> Array:
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.ffi.ffi_call(f"specformer_{kernel}", result)(*arguments, **attributes)


def panel_width() -> int:
    return load_kernels().panel_width()
