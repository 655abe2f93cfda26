"""A block's attention on the accelerators' back ends, against XLA's, which the references check."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from specformer_jax.drafters.layers.block_attention import BlockMask, attend_to_cache
from specformer_jax.ops.attention import cudnn
from specformer_jax.ops.attention.cudnn import CudnnAttention
from specformer_jax.ops.attention.pallas import PallasAttention
from specformer_jax.ops.attention.xla import AttentionBackend
from tests.support.pages import filled_cache, gathered_attention, of_sequences


@pytest.mark.slow
@pytest.mark.parametrize("backend", [PallasAttention(), CudnnAttention()], ids=["Pallas", "cuDNN"])
@pytest.mark.parametrize(
    "mask", [{}, {"window": 20}, {"window": 20, "causal": True, "window_from_block": True}], ids=str
)
def test_it_is_the_same_on_every_back_end(backend, mask, monkeypatch):
    """Pallas simulates a TPU, and JAX's own attention stands in for cuDNN's."""
    monkeypatch.setattr(cudnn, "paged_attention", gathered_attention)
    rng = np.random.default_rng(0)

    @partial(jax.jit, static_argnums=0)
    def run(backend, queries, stored):
        cache = of_sequences(filled_cache(backend, *stored), [0, 2])
        return attend_to_cache(backend, queries, cache, jnp.array([254, 5]), BlockMask(**mask))

    inputs = rng.normal(0, 3, (2, 4, 6, 16)), rng.normal(size=(2, 3, 300, 2, 16))
    with jax.default_device(jax.devices("cpu")[0]), pltpu.force_tpu_interpret_mode():
        np.testing.assert_allclose(
            run(backend, *inputs), run(AttentionBackend(), *inputs), atol=1e-5
        )
