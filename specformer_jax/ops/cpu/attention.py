"""The Python side of attention.h."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from specformer_jax.ops.attention.xla import AttentionBackend, KeysOrValues, Queries
from specformer_jax.ops.cache import KVCache
from specformer_jax.ops.cpu.build import load_kernels
from specformer_jax.ops.flat_batch import AttentionMetadata

# How the kernels tell the types apart, and how many numbers a word holds.
_WORDS = {"float32": (jnp.float32, 1), "bfloat16": (jnp.uint32, 2), "float16": (jnp.int32, 2)}


@dataclass(frozen=True)
class CpuAttention(AttentionBackend):
    name: ClassVar[str] = "CPU kernels"
    stored_as: Literal["float32", "bfloat16", "float16"] = "float32"

    def new_cache(self, pages: int, heads: int, dim: int, dtype: DTypeLike) -> KVCache:
        # Both are panels, so that attention is two products of the kind that `linear` does.
        width, size = load_kernels().panel_width(), self.page_size
        word, per_word = _WORDS[self.stored_as]
        return KVCache(
            page_size=size,
            keys=jnp.zeros((pages, heads, size // width, dim // per_word, width), word),
            values=jnp.zeros((pages, heads, -(-dim // width), size // per_word, width), word),
        )

    def write(
        self, cache: KVCache, keys: KeysOrValues, values: KeysOrValues, metadata: AttentionMetadata
    ) -> KVCache:
        stored = (cache.keys, cache.values)
        call = jax.ffi.ffi_call(
            "specformer_write",
            [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in stored],
            input_output_aliases={0: 0, 1: 1},
        )
        keys, values = call(*stored, keys, values, cache.table, metadata.start, metadata.counts)
        return cache.replace(keys=keys, values=values)

    def attend(self, queries: Queries, cache: KVCache, metadata: AttentionMetadata) -> Queries:
        result = jax.ShapeDtypeStruct(queries.shape, jnp.float32)
        return jax.ffi.ffi_call("specformer_attend", result)(
            queries, cache.keys, cache.values, cache.table, metadata.start, metadata.first
        )
