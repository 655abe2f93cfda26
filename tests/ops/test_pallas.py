"""The TPU kernel against the reference back end, in Pallas's simulation of a TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from specformer_jax.check.attention import HEADS
from specformer_jax.ops import AttentionMetadata, Backend, pallas
from specformer_jax.ops.attention_trial import PASSES, attention_errors
from specformer_jax.ops.pallas import PallasBackend

LENGTH, SLOTS = 600, 3


@pytest.fixture(autouse=True)
def simulated_tpu():
    with jax.default_device(jax.devices("cpu")[0]), pltpu.force_tpu_interpret_mode():
        yield


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def attention(backend, metadata, slots, heads=4, kv_heads=2, dtype=np.float32, stale=None):
    """Writes a metadata's keys and values into a full cache, and attends. `stale` holds NaN."""
    shape = metadata.first.shape
    queries, new = (
        normal(*shape, heads, 16, dtype=dtype),
        normal(2, *shape, kv_heads, 16, dtype=dtype),
    )
    old = normal(2, SLOTS, LENGTH, kv_heads, 16, dtype=dtype)
    if stale is not None:
        old[:, stale] = np.nan

    @jax.jit
    def run(queries, old, new, metadata, slots):
        cache = backend.new_cache(*old.shape[1:], dtype)
        cache = backend.write(cache, *old, AttentionMetadata.causal(jnp.zeros(SLOTS, int), LENGTH))
        cache = backend.write(cache.replace(slots=slots), *new, metadata)
        return backend.attend(queries * 3, cache, metadata)

    return np.asarray(run(queries, old, new, metadata, slots and np.array(slots)), np.float32)


@pytest.mark.parametrize(
    ("start", "time", "window", "slots", "options"),
    [
        ([0, 254, 595], 5, None, None, {"heads": 6}),
        ([513, 40], 1, 100, [2, 0], {"kv_heads": 4}),
        ([250], 70, None, [1], {"dtype": jnp.bfloat16}),
    ],
    ids=["verification", "a window on a narrow batch", "a prompt chunk"],
)
def test_it_equals_the_reference(start, time, window, slots, options):
    metadata = AttentionMetadata.causal(np.array(start, np.int32), time, window)
    found, expected = (
        attention(b, metadata, slots, **options) for b in (PallasBackend(), Backend())
    )
    np.testing.assert_allclose(found, expected, atol=0.03 if "dtype" in options else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_it_passes_its_trial_at_every_familys_head_size(heads):
    errors = attention_errors(PallasBackend(), jax.devices("cpu")[0], heads, "bfloat16", PASSES)
    assert max(errors.values()) < 0.6


def test_a_long_pack_is_read_in_tiles_that_keep_its_sequences_apart(monkeypatch):
    monkeypatch.setattr(pallas, "TILE_QUERIES", 1024)
    first = np.repeat([0, 30, 330], [30, 300, 260]).astype(np.int32)
    metadata = AttentionMetadata(np.zeros(1, np.int32), first[None])
    found, expected = (attention(b, metadata, [0]) for b in (PallasBackend(), Backend()))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_short_row_reads_no_block_past_its_length_beside_a_long_one():
    metadata = AttentionMetadata.causal(np.array([0, 254, 595], np.int32), 5)
    stale = np.arange(LENGTH) >= np.array([[1], [2], [3]]) * PallasBackend.block
    found = attention(PallasBackend(), metadata, None, stale=stale)
    np.testing.assert_allclose(found, attention(Backend(), metadata, None), atol=1e-5)
    assert np.isnan(attention(Backend(), metadata, None, stale=stale)).any()
