"""What tells fine-tunes of one architecture apart, whatever their name, folder or sharding."""

import hashlib

import jax.numpy as jnp

from specformer_jax.models.checkpoint import Checkpoint
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.lora import AdaptedCheckpoint
from specformer_jax.models.weights import weight_table


def fingerprint(checkpoint: Checkpoint, config: ModelConfig) -> str:
    digest = hashlib.sha256()
    if isinstance(checkpoint, AdaptedCheckpoint):
        # All of the adapter counts, since it may leave the sampled layers as they were.
        digest.update(fingerprint(checkpoint.base, checkpoint.base_config).encode())
        digest.update(checkpoint.adapter_digest())
        return digest.hexdigest()[:32]
    kernels = [weight for weight in weight_table(config) if weight.is_kernel]
    for weight in (*kernels[:4], *kernels[-5:]):
        for name, shape in weight.tensors.items():
            sample = checkpoint.read(name, shape, (slice(0, 2),))
            # Rounded, so that a copy saved in a wider type is the same model.
            digest.update(repr(shape).encode() + sample.astype(jnp.bfloat16).tobytes())
    return digest.hexdigest()[:32]
