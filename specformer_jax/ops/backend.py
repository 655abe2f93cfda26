"""The reference back end, in plain JAX. The others replace the parts that they do faster."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax, nn
from jax.stages import Compiled, Lowered
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from specformer_jax.ops.attention.xla import EXACT, AttentionBackend
from specformer_jax.ops.cache import KVCache
from specformer_jax.ops.experts import GroupedProduct, Router, mix
from specformer_jax.ops.flat_batch import AttentionMetadata
from specformer_jax.ops.quantized import Quantized
from specformer_jax.ops.quantized_matrix import QuantizedMatrix
from specformer_jax.ops.rope import Rotation

# A weight matrix as `Backend.pack` laid it out, or a plain [in, out] array.
Matrix = Any
Activation = Literal["silu", "gelu_tanh"]

FusedLayer = Callable[[Array, Rotation, KVCache, AttentionMetadata], tuple[Array, KVCache]]


class LayerWeights(NamedTuple):
    """Of one decoder layer. None stands for a vector that the layer lacks."""

    # For qkv, out, gate_up and down.
    matrices: list[Matrix]
    biases: list[Float[Array, " out"] | None]
    # Of the norms before attention and the MLP, of queries and keys, and after the two.
    scales: list[Float[Array, " dim"] | None]
    epsilon: float
    activation: Activation
    residual_scale: float
    # With one, gate_up and down hold all the experts.
    router: Router | None


@struct.dataclass
class Columns:
    """A matrix whose columns are shared out over a mesh axis. Every device gets the product."""

    part: Matrix
    axis: str = struct.field(pytree_node=False)


@struct.dataclass
class Adapted:
    """A matrix with a LoRA's factors beside it. Added in, a small update would round away."""

    base: Matrix
    a: Matrix
    b: Matrix


@struct.dataclass
class Joined:
    """Matrices side by side, whose formats cannot be packed as one."""

    parts: tuple[Matrix, ...]


@struct.dataclass
class Reordered:
    """A matrix that takes its inputs in an order of its own."""

    base: Matrix
    order: Int[Array, "in 1"]
    # The mesh axis that splits the inputs, if one does. `order` then picks from all of them.
    axis: str | None = struct.field(pytree_node=False)


@struct.dataclass
class TiedTable:
    """A tied LM head, which keeps the embedding's layout and so serves as both."""

    # On a CPU, bfloat16 is held as its bits, or XLA would widen all of it for a lookup.
    table: Shaped[Array, "out in"]


def join(parts: Sequence[Matrix]) -> Matrix:
    return parts[0] if len(parts) == 1 else Joined(tuple(parts))


def _as_floats(x: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    return lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x


@dataclass(frozen=True)
class Backend:
    """It packs matrices, multiplies by them, and does the small steps between the products."""

    attention: AttentionBackend = field(default_factory=AttentionBackend)
    grouped: GroupedProduct = field(default_factory=GroupedProduct, kw_only=True)
    rounds_drafters: bool = field(default=False, kw_only=True)
    # Whether `zeros` takes memory only as it is written.
    allocates_lazily: ClassVar[bool] = False
    # Whether a flat batch costs what its tokens cost, and not what its size does.
    skips_padding: ClassVar[bool] = False
    # Whether a row's result has the same bits in any batch.
    is_batch_invariant: ClassVar[bool] = False

    def compile(self, program: Lowered, has_large_loops: bool) -> Compiled:
        """`has_large_loops`: some heavy work has no kernel, as a recurrent layer's has none."""
        return program.compile()

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return jnp.zeros(shape, dtype)

    def fused_layer(self, weights: LayerWeights) -> FusedLayer | None:
        """A whole decoder layer in one call, if this back end has one for such a layer."""
        return None

    @property
    def fused_sampler(self) -> Callable[..., tuple[Array, Array]] | None:
        """A kernel that stands in for sampling/sampler.py, if this back end has one."""
        return None

    def bfloat16_itemsize(self, dtype: DTypeLike) -> float:
        """The bytes that `pack` is expected to take for a weight of bfloat16."""
        return jnp.dtype(dtype).itemsize

    def for_drafts(self) -> "Backend":
        """With whatever rounding saves time, since a drafter's can never change a token."""
        return self

    def for_quantized_model(self) -> "Backend":
        """A drafter in 16 bits would add twice the share to its steps."""
        return replace(self, rounds_drafters=True)

    def activation_dtype(self, precision: DTypeLike) -> np.dtype:
        return jnp.dtype(precision)

    def embed(
        self, table: Matrix, tokens: Int[Array, "*shape"], dtype: DTypeLike
    ) -> Float[Array, "*shape width"]:
        """The table is float32, the bits of bfloat16, or from `pack_table` or `pack_quantized`."""
        if isinstance(table, QuantizedMatrix):
            return table.columns(tokens).astype(dtype)
        rows = (table.table if isinstance(table, TiedTable) else table)[tokens]
        return _as_floats(rows).astype(dtype)

    def pack(self, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Matrix:
        """Lays out a frozen matrix for `linear`."""
        return matrix.T.astype(dtype)

    def pack_table(self, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Matrix:
        """`pack` for `embed` too."""
        table, is_on_cpu = matrix.astype(dtype), next(iter(matrix.devices())).platform == "cpu"
        return TiedTable(table.view(jnp.uint16) if is_on_cpu and table.itemsize == 2 else table)

    def pack_int8(self, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Matrix:
        """`pack` for a drafter, whose rounding can cost a draft but never change a token."""
        return QuantizedMatrix.int8(matrix) if self.rounds_drafters else self.pack(matrix, dtype)

    def copies_lm_head(self, width: int) -> bool:
        """Whether `linear_for_argmax` gains from a copy in 8 bits, which `pack_lm_head` adds."""
        return False

    def pack_lm_head(self, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Matrix:
        """`pack_table` for `linear_for_argmax` too."""
        return self.pack_table(matrix, dtype)

    def int8_copy_of(self, lm_head: Matrix) -> Matrix | None:
        """What `pack_lm_head` added, which is what `pack_int8` would make."""
        return None

    def pack_quantized(self, parts: Sequence[Quantized]) -> Matrix | None:
        """Lays out one device's parts side by side, or gives None if they must be widened.

        They may be of any formats, but have no `order`. A single part also serves `embed`.
        The result's arrays may be on the host, and each has at least two axes.
        """
        alike = itertools.groupby(parts, lambda part: part.format)
        return join([QuantizedMatrix.of(list(run)) for _, run in alike])

    def add_low_rank(
        self,
        matrix: Matrix,
        a: Float[Array, "rank in"],
        b: Float[Array, "out rank"],
        dtype: DTypeLike,
    ) -> Matrix:
        """A packed matrix that `linear` takes for `matrix + b @ a`. The factors are float32."""
        return Adapted(matrix, self.pack(a, dtype), self.pack(b, dtype))

    def linear(
        self,
        x: Float[Array, "*rows in"],
        matrix: Matrix,
        dtype: DTypeLike,
        used: Int[Array, ""] | None = None,
    ) -> Float[Array, "*rows out"]:
        """Past the first `used` rows, the result may hold anything."""
        if isinstance(matrix, Columns):
            part = self.linear(x, matrix.part, dtype)
            return lax.all_gather(part, matrix.axis, axis=part.ndim - 1, tiled=True)
        if isinstance(matrix, Adapted):
            update = self.linear(self.linear(x, matrix.a, x.dtype), matrix.b, jnp.float32)
            return (self.linear(x, matrix.base, jnp.float32) + update).astype(dtype)
        if isinstance(matrix, Joined):
            return jnp.concatenate([self.linear(x, part, dtype) for part in matrix.parts], axis=-1)
        if isinstance(matrix, Reordered):
            if matrix.axis:
                x = lax.all_gather(x, matrix.axis, axis=x.ndim - 1, tiled=True)
            return self.linear(
                jnp.take(x, matrix.order[:, 0], axis=-1, mode="clip"), matrix.base, dtype
            )
        if isinstance(matrix, QuantizedMatrix):
            return matrix.product(x, dtype)
        if isinstance(matrix, TiedTable):
            matrix = _as_floats(matrix.table).T
        precision = EXACT if x.dtype == jnp.float32 else None
        return jnp.dot(x, matrix.astype(x.dtype), precision=precision, preferred_element_type=dtype)

    def linear_for_argmax(
        self,
        x: Float[Array, "*rows in"],
        matrix: Matrix,
        used: Int[Array, ""] | None,
        only_argmax: Bool[Array, ""],
    ) -> Float[Array, "*rows out"]:
        """With `only_argmax`, a row's other outputs may be anything below its largest."""
        return self.linear(x, matrix, jnp.float32, used)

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
        """The weighted sum of each token's experts. Past `used` it may hold anything."""

        def product(rows: Array, matrix: Matrix, counts: Array) -> Array:
            if isinstance(matrix, QuantizedMatrix):
                return self.grouped.quantized(rows, matrix, counts)
            return self.grouped(rows, matrix, counts)

        def apply(rows: Array, counts: Array) -> Array:
            return product(self.swiglu(product(rows, gate_up, counts), activation), down, counts)

        return mix(x, routed_by, router, apply, used)

    def rms_norm(
        self, x: Float[Array, "... dim"], scale: Float[Array, "... dim"], epsilon: float
    ) -> Float[Array, "... dim"]:
        wide = x.astype(jnp.float32)
        normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
        return (normed * scale).astype(x.dtype)

    def rotate(
        self, x: Float[Array, "*time heads dim"], by: Rotation
    ) -> Float[Array, "*time heads dim"]:
        """The angles may cover only the start of each head."""
        half = by.cos.shape[-1]
        low, high, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
        turned = [low * by.cos - high * by.sin, high * by.cos + low * by.sin, rest]
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)

    def softmax(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
        return nn.softmax(x)

    def swiglu(
        self, gate_up: Float[Array, "*rows 2*hidden"], activation: Activation = "silu"
    ) -> Float[Array, "*rows hidden"]:
        gate, up = jnp.split(gate_up, 2, axis=-1)
        return (nn.silu(gate) if activation == "silu" else nn.gelu(gate, approximate=True)) * up


@dataclass(frozen=True)
class TpuBackend(Backend):
    def linear(
        self,
        x: Float[Array, "*rows in"],
        matrix: Matrix,
        dtype: DTypeLike,
        used: Int[Array, ""] | None = None,
    ) -> Float[Array, "*rows out"]:
        # Or XLA folds the next reshape into the product, and transposes the matrix at every call.
        return lax.optimization_barrier(super().linear(x, matrix, dtype))
