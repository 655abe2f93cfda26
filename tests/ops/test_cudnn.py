"""The work around the cuDNN call, with JAX's own attention standing in for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specformer_jax.ops import AttentionMetadata, Backend, KVCache
from specformer_jax.ops.attention_trial import Heads, attention_fault
from specformer_jax.ops.cudnn import CudnnBackend

REAL = jax.nn.dot_product_attention


@pytest.fixture
def stand_in(monkeypatch):
    def install(**changes):
        def attention(*arguments, **options):
            return REAL(*arguments, **{**options, "implementation": "xla", **changes})

        monkeypatch.setattr(jax.nn, "dot_product_attention", attention)

    return install


@pytest.mark.parametrize("slots", [None, [2], [2, 0]])
def test_folded_queries_give_the_reference_attention(stand_in, slots):
    stand_in()
    rng, rows = np.random.default_rng(0), len(slots or range(3))
    keys, values = jnp.asarray(rng.normal(size=(2, 3, 128, 2, 8)))
    cache = KVCache(keys, values, slots and jnp.array(slots))
    metadata = AttentionMetadata.causal(jnp.array([70, 0, 31][:rows]), 5, window=40)
    inputs = jnp.asarray(rng.normal(size=(rows, 5, 6, 8))), cache, metadata
    with jax.default_matmul_precision("highest"):
        found = CudnnBackend().attend(*inputs)
    np.testing.assert_allclose(found, Backend().attend(*inputs), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [({}, None), ({"mask": None}, "differs from XLA's in verification and prefill")],
)
def test_the_trial_finds_a_wrong_or_failing_kernel(stand_in, changes, fault):
    stand_in(**changes)
    found = attention_fault.__wrapped__(CudnnBackend(), jax.devices()[0], Heads(2, 1, 16))
    assert found is None if fault is None else fault in found
