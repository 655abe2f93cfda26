"""Writes the tiny model that the references' random heads draft for.

It writes mostly two letters, so a random head is right about half the time: steps end at every
position of a chain.
"""

import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from tests.support.checkpoints import write_tiny_model

A, B = b"ab"
SIZES = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "num_hidden_layers": 8}


def write_target(folder):
    write_tiny_model(folder, **SIZES, num_attention_heads=4, num_key_value_heads=2)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    rows = np.random.default_rng(0).normal(0, 0.05, tensors["lm_head.weight"].shape)
    rows[A] *= 40
    rows[B] = -rows[A]
    tensors["lm_head.weight"] = rows.astype(jnp.bfloat16)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    write_target(Path(sys.argv[1]) / "target")
