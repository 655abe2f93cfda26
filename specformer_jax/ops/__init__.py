"""The arithmetic of a decoder, with a back end for each platform."""

from specformer_jax.ops.backend import Activation, Backend, LayerWeights
from specformer_jax.ops.cache import KVCache, TokenCache
from specformer_jax.ops.flat_batch import AttentionMetadata
from specformer_jax.ops.rope import Rotation, rotation_at
from specformer_jax.ops.select import select_backend

__all__ = [
    "Activation",
    "AttentionMetadata",
    "Backend",
    "KVCache",
    "LayerWeights",
    "Rotation",
    "TokenCache",
    "rotation_at",
    "select_backend",
]
