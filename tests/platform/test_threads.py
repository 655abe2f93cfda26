"""The CPU kernels give the same bits on any number of threads."""

import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from specformer_jax.ops import AttentionMetadata
from specformer_jax.ops.cpu import CpuBackend, load_kernels
from tests.support.pages import filled_cache

LENGTH, ROOT = 1000, Path(__file__).parents[2]


def results():
    """Few rows in a long context are the case in which threads share one key head."""
    load_kernels()
    normal, found = np.random.default_rng(0).standard_normal, []
    for kernels in (CpuBackend(), CpuBackend(in_bfloat16=True)):
        matrix = kernels.pack(jnp.asarray(normal((300, 78)), jnp.bfloat16), jnp.float32)
        found.append(kernels.linear(normal((130, 78), np.float32), matrix, jnp.float32))
        cache = filled_cache(kernels.attention, *normal((2, 1, LENGTH, 3, 42), np.float32))
        for time, window in ((1, None), (5, 700), (20, None)):
            metadata = AttentionMetadata.causal(np.array([LENGTH - time], np.int32), time, window)
            queries = normal((1, time, 9, 42), np.float32)
            found.append(kernels.attention.attend(queries, cache, metadata))
    return np.concatenate([np.ravel(x) for x in found])


def test_one_thread_and_five_agree(tmp_path):
    for threads in ("1", "5"):
        variables = os.environ | {"OMP_NUM_THREADS": threads, "JAX_PLATFORMS": "cpu"}
        subprocess.run(
            [sys.executable, "-m", __name__, tmp_path / threads],
            env=variables,
            cwd=ROOT,
            check=True,
        )
    one, five = (np.load(tmp_path / f"{threads}.npy") for threads in ("1", "5"))
    assert np.isfinite(one).all()
    np.testing.assert_array_equal(one, five)


if __name__ == "__main__":
    np.save(sys.argv[1], results())
