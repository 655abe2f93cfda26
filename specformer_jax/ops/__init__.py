"""The arithmetic of a decoder, with a back end for each platform."""

from specformer_jax.ops.cache import KVCache
from specformer_jax.ops.flat_batch import AttentionMetadata
from specformer_jax.ops.rope import Rotation, rotation_at
from specformer_jax.ops.select import select_backend
from specformer_jax.ops.xla import Activation, Backend, LayerWeights

__all__ = [
    "Activation",
    "AttentionMetadata",
    "Backend",
    "KVCache",
    "LayerWeights",
    "Rotation",
    "rotation_at",
    "select_backend",
]
