"""The work around the cuDNN call, with JAX's own attention standing in for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specformer_jax.ops import AttentionMetadata, Backend
from specformer_jax.ops.attention import cudnn
from specformer_jax.ops.attention.trial import Heads, attention_fault
from specformer_jax.ops.attention.xla import AttentionBackend
from tests.support.pages import filled_cache, gathered_attention, of_sequences


@pytest.mark.parametrize("sequences", [[0, 1, 2], [2], [2, 0]])
def test_folded_queries_give_the_reference_attention(monkeypatch, sequences):
    monkeypatch.setattr(cudnn, "paged_attention", gathered_attention)
    rng, rows = np.random.default_rng(0), len(sequences)
    stored = jnp.asarray(rng.normal(size=(2, 3, 200, 2, 8)))
    metadata = AttentionMetadata.causal(jnp.array([170, 0, 31][:rows]), 5, window=40)
    queries = jnp.asarray(rng.normal(size=(rows, 5, 6, 8)))
    found, expected = (
        each.attend(queries, of_sequences(filled_cache(each, *stored), sequences), metadata)
        for each in (cudnn.CudnnAttention(), AttentionBackend())
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


def without_bias(queries, keys, values, bias, *rest):
    return gathered_attention(queries, keys, values, None, *rest)


def in_order(*inputs):
    *rest, table = inputs
    return gathered_attention(*rest, jnp.arange(table.size).reshape(table.shape))


@pytest.mark.parametrize("kernel", [gathered_attention, without_bias, in_order])
def test_the_trial_finds_a_wrong_kernel(monkeypatch, kernel):
    monkeypatch.setattr(cudnn, "paged_attention", kernel)
    backend = Backend(cudnn.CudnnAttention())
    found = attention_fault.__wrapped__(backend, jax.devices()[0], Heads(2, 1, 16))
    wrong = "its result differs from XLA's in verification and prefill"
    assert found == (None if kernel is gathered_attention else wrong)
