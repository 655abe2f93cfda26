"""JAX's TPU kernel, with our cache and batch around it, against XLA in Pallas's interpreter."""

import jax
import pytest
from jax._src.literals import TypedInt
from jax.experimental.pallas import tpu as pltpu

from specformer_jax.ops import Backend
from specformer_jax.ops.attention.ragged_paged import InterleavedCache, RaggedPagedAttention
from specformer_jax.ops.attention.trial import PASSES, Heads, attention_errors

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("heads", "passes"),
    [
        (Heads(4, 2, 128), ["verification"]),
        pytest.param(Heads(32, 8, 128), PASSES, marks=slow),
        pytest.param(Heads(4, 1, 256), PASSES, marks=slow),
        pytest.param(Heads(2, 1, 512), ["verification", "drafting"], marks=slow),
    ],
)
def test_it_equals_the_reference(heads, passes, monkeypatch):
    # The TPU simulator cannot run this kernel. The plain interpreter can, but for this attribute.
    monkeypatch.setattr(TypedInt, "shape", (), raising=False)
    backend, cpu = Backend(RaggedPagedAttention()), jax.devices("cpu")[0]
    with pltpu.force_tpu_interpret_mode(True):
        assert max(attention_errors(backend, cpu, heads, "bfloat16", passes).values()) < 0.6


@pytest.mark.parametrize(
    ("heads", "dim", "fits"), [(8, 128, True), (3, 128, False), (8, 64, False)]
)
def test_heads_that_it_cannot_tile_get_our_own_kernels_cache(heads, dim, fits):
    cache = RaggedPagedAttention().new_causal_cache(2, heads, dim, "bfloat16", None)
    assert isinstance(cache, InterleavedCache) == fits
