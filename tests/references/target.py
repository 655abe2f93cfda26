"""Writes the tiny models that the references draft for."""

import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from tests.support.checkpoints import write_tiny_model

A, B = b"ab"
SIZES = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "num_hidden_layers": 8}


def write_target(folder):
    """It writes mostly two letters, so a random head is right about half the time."""
    write_tiny_model(folder, **SIZES, num_attention_heads=4, num_key_value_heads=2)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    rows = np.random.default_rng(0).normal(0, 0.05, tensors["lm_head.weight"].shape)
    rows[A] *= 40
    rows[B] = -rows[A]
    tensors["lm_head.weight"] = rows.astype(jnp.bfloat16)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_model_with_mtp(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "mtp_num_hidden_layers": 1}
    write_tiny_model(folder, "qwen3_5_text", **sizes, num_attention_heads=4, num_key_value_heads=2)


if __name__ == "__main__":
    write_target(Path(sys.argv[1]) / "target")
    write_model_with_mtp(Path(sys.argv[1]) / "speculators-mtp")
