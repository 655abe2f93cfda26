"""The reference back end, in plain JAX. The others replace the parts that they do faster."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax, nn
from jax.stages import Compiled, Lowered
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specformer_jax.ops.cache import KVCache
from specformer_jax.ops.flat_batch import AttentionMetadata
from specformer_jax.ops.rope import Rotation

# A weight matrix as `Backend.pack` laid it out, or a plain [in, out] array.
Matrix = Any
Activation = Literal["silu", "gelu_tanh"]

# Accelerators multiply float32 with fewer bits unless told not to, which would change tokens.
EXACT = lax.Precision.HIGHEST
MASKED = -1e30
# A row of so many tokens or more is a part of a prompt, not a chain of drafts.
LONG_ROW = 34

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


@struct.dataclass
class Columns:
    """A matrix whose columns are shared out over a mesh axis. Every device gets the product."""

    part: Matrix
    axis: str = struct.field(pytree_node=False)


@struct.dataclass
class Adapted:
    """A matrix with a LoRA's factors beside it. Added in, a small update would round away."""

    base: Matrix
    a: Float[Array, "in rank"]
    b: Float[Array, "rank out"]


@dataclass(frozen=True)
class Backend:
    name: ClassVar[str] = "XLA"
    # Prompt tokens a pass: about where arithmetic starts to cost more than reading the weights.
    prefill_chunk: int = 256
    # Attention reads the cache in blocks of this many positions.
    block: ClassVar[int] = 128
    # Whether a flat batch costs what its tokens cost, and not what its size does.
    skips_padding: ClassVar[bool] = False
    # Whether a row's result has the same bits in any batch.
    is_batch_invariant: ClassVar[bool] = False
    # Whether `pack` leaves bfloat16 weights as they are, whatever the arithmetic.
    keeps_bfloat16: ClassVar[bool] = False

    def compile(self, program: Lowered) -> Compiled:
        return program.compile()

    def fused_layer(self, weights: LayerWeights) -> FusedLayer | None:
        """A whole decoder layer in one call, if this back end has one for such a layer."""
        return None

    @property
    def fused_sampler(self) -> Callable[..., tuple[Array, Array]] | None:
        """A kernel that stands in for sampling/sampler.py, if this back end has one."""
        return None

    def for_drafts(self) -> "Backend":
        """With whatever rounding saves time, since a drafter's can never change a token."""
        return self

    def activation_dtype(self, precision: DTypeLike) -> np.dtype:
        return jnp.dtype(precision)

    def embed(
        self, table: Array, tokens: Int[Array, "*shape"], dtype: DTypeLike
    ) -> Float[Array, "*shape width"]:
        """Rows of a table of float32, or of the bits of bfloat16."""
        rows = table[tokens]
        if rows.dtype == jnp.uint16:
            rows = lax.bitcast_convert_type(rows, jnp.bfloat16)
        return rows.astype(dtype)

    def pack(self, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Matrix:
        """Lays out a frozen matrix for `linear`."""
        return matrix.T.astype(dtype)

    def pack_int8(self, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Matrix:
        """`pack` for a drafter, whose rounding can cost a draft but never change a token."""
        return self.pack(matrix, dtype)

    def add_low_rank(
        self,
        matrix: Matrix,
        a: Float[Array, "rank in"],
        b: Float[Array, "out rank"],
        dtype: DTypeLike,
    ) -> Matrix:
        """A packed matrix that `linear` takes for `matrix + b @ a`. The factors are float32."""
        return Adapted(matrix, a.T.astype(dtype), b.T.astype(dtype))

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
        precision = EXACT if x.dtype == jnp.float32 else None
        return jnp.dot(x, matrix.astype(x.dtype), precision=precision, preferred_element_type=dtype)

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

    def swiglu(
        self, gate_up: Float[Array, "*rows 2*hidden"], activation: Activation = "silu"
    ) -> Float[Array, "*rows hidden"]:
        gate, up = jnp.split(gate_up, 2, axis=-1)
        return (nn.silu(gate) if activation == "silu" else nn.gelu(gate, approximate=True)) * up

    def new_cache(self, slots: int, length: int, heads: int, dim: int, dtype: DTypeLike) -> KVCache:
        shape = (slots, self.whole_blocks(length), heads, dim)
        return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def whole_blocks(self, length: int) -> int:
        return -(-length // self.block) * self.block

    def write(
        self,
        cache: KVCache,
        keys: Float[Array, "batch time kv_heads dim"],
        values: Float[Array, "batch time kv_heads dim"],
        metadata: AttentionMetadata,
    ) -> KVCache:
        where = (cache.slot_of_each_row()[:, None], metadata.index)
        return replace(
            cache,
            keys=cache.keys.at[where].set(keys, unique_indices=True),
            values=cache.values.at[where].set(values, unique_indices=True),
        )

    def attend(
        self,
        queries: Float[Array, "batch time heads dim"],
        cache: KVCache,
        metadata: AttentionMetadata,
    ) -> Float[Array, "batch time heads dim"]:
        """Softmax attention, block by block as far as the longest row. It has no gradient."""
        batch, time, _, dim = queries.shape
        if batch > 1 and time >= LONG_ROW:
            return self._attend_row_by_row(queries, cache, metadata)
        grouped = queries.reshape(batch, time, cache.keys.shape[2], -1, dim)
        precision = EXACT if queries.dtype == jnp.float32 else None

        def product(axes: str, a: Array, b: Array) -> Array:
            return jnp.einsum(axes, a, b, precision=precision, preferred_element_type=jnp.float32)

        def read(stored: Array, offset: Array) -> Array:
            if cache.slots is None:
                return lax.dynamic_slice_in_dim(stored, offset, self.block, axis=1)
            return stored[cache.slots[:, None], offset + jnp.arange(self.block)]

        def add_block(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, mixed = carry
            offset = i * self.block
            scores = product("btkgd,bskd->bktgs", grouped, read(cache.keys, offset)) * dim**-0.5
            seen = metadata.sees(offset + jnp.arange(self.block))[:, None, :, None]
            scores = jnp.where(seen, scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            values = read(cache.values, offset)
            return (
                new_peak,
                total * fade + weights.sum(axis=-1, keepdims=True),
                mixed * fade + product("bktgs,bskd->bktgd", weights.astype(values.dtype), values),
            )

        mixed = jnp.zeros_like(grouped.swapaxes(1, 2), jnp.float32)
        zero = mixed[..., :1]
        blocks = metadata.first.min() // self.block, metadata.index.max() // self.block + 1
        _, total, mixed = lax.fori_loop(*blocks, add_block, (zero + MASKED, zero, mixed))
        return (mixed / total).swapaxes(1, 2).reshape(queries.shape).astype(queries.dtype)

    def _attend_row_by_row(
        self,
        queries: Float[Array, "batch time heads dim"],
        cache: KVCache,
        metadata: AttentionMetadata,
    ) -> Float[Array, "batch time heads dim"]:
        """So that a long prompt does not make the rows beside it read as far as it does."""

        def attend(row: tuple[Array, ...]) -> Array:
            own, slot, start, first = (x[None] for x in row)
            return self.attend(own, replace(cache, slots=slot), AttentionMetadata(start, first))[0]

        metadata = metadata.shortened()
        return lax.map(attend, (queries, cache.slot_of_each_row(), metadata.start, metadata.first))
