"""A block's attention on the accelerators' back ends, against XLA's, which the references check."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from specformer_jax.drafters.layers.block_attention import BlockMask, attend_to_cache
from specformer_jax.ops import AttentionMetadata, Backend
from specformer_jax.ops.cudnn import CudnnBackend
from specformer_jax.ops.pallas import PallasBackend


@pytest.mark.slow
@pytest.mark.parametrize("backend", [PallasBackend(), CudnnBackend()], ids=["Pallas", "cuDNN"])
@pytest.mark.parametrize(
    "mask", [{}, {"window": 20}, {"window": 20, "causal": True, "window_from_block": True}], ids=str
)
def test_it_is_the_same_on_every_back_end(backend, mask, monkeypatch):
    """Pallas simulates a TPU, and JAX's own attention stands in for cuDNN's."""
    real, rng = jax.nn.dot_product_attention, np.random.default_rng(0)
    monkeypatch.setattr(
        jax.nn,
        "dot_product_attention",
        lambda *xs, **keys: real(*xs, **keys | {"implementation": "xla"}),
    )

    @partial(jax.jit, static_argnums=0)
    def run(backend, queries, stored):
        whole = AttentionMetadata.causal(jnp.zeros(3, int), 300)
        cache = backend.write(backend.new_cache(3, 300, 2, 16, jnp.float32), *stored, whole)
        cache = cache.replace(slots=jnp.array([0, 2]))
        return attend_to_cache(backend, queries, cache, jnp.array([254, 5]), BlockMask(**mask))

    inputs = rng.normal(0, 3, (2, 4, 6, 16)), rng.normal(size=(2, 3, 300, 2, 16))
    with jax.default_device(jax.devices("cpu")[0]), pltpu.force_tpu_interpret_mode():
        np.testing.assert_allclose(run(backend, *inputs), run(Backend(), *inputs), atol=1e-5)
