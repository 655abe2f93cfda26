"""The TPU kernel against the reference back end, in Pallas's simulation of a TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from specformer_jax.check.attention import HEADS
from specformer_jax.ops import AttentionMetadata, Backend
from specformer_jax.ops.attention import pallas
from specformer_jax.ops.attention.pallas import PallasAttention
from specformer_jax.ops.attention.trial import PASSES, attention_errors
from specformer_jax.ops.attention.xla import AttentionBackend
from tests.support.pages import filled_cache, of_sequences

LENGTH, SEQUENCES = 600, 3


@pytest.fixture(autouse=True)
def simulated_tpu():
    with jax.default_device(jax.devices("cpu")[0]), pltpu.force_tpu_interpret_mode():
        yield


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def attention(backend, metadata, sequences, heads=4, kv_heads=2, dtype=np.float32, stale=None):
    """Writes a metadata's keys and values into a full cache, and attends. `stale` holds NaN."""
    shape = metadata.first.shape
    queries, new = (
        normal(*shape, heads, 16, dtype=dtype),
        normal(2, *shape, kv_heads, 16, dtype=dtype),
    )
    old = normal(2, SEQUENCES, LENGTH, kv_heads, 16, dtype=dtype)
    if stale is not None:
        old[:, stale] = np.nan

    @jax.jit
    def run(queries, old, new, metadata, sequences):
        cache = of_sequences(filled_cache(backend, *old), sequences)
        return backend.attend(queries * 3, backend.write(cache, *new, metadata), metadata)

    return np.asarray(
        run(queries, old, new, metadata, sequences and np.array(sequences)), np.float32
    )


@pytest.mark.parametrize(
    ("start", "time", "window", "sequences", "options"),
    [
        ([0, 254, 595], 5, None, None, {"heads": 6}),
        ([513, 40], 1, 100, [2, 0], {"kv_heads": 4}),
        ([250], 70, None, [1], {"dtype": jnp.bfloat16}),
    ],
    ids=["verification", "a window on a narrow batch", "a prompt chunk"],
)
def test_it_equals_the_reference(start, time, window, sequences, options):
    metadata = AttentionMetadata.causal(np.array(start, np.int32), time, window)
    found, expected = (
        attention(b, metadata, sequences, **options)
        for b in (PallasAttention(), AttentionBackend())
    )
    np.testing.assert_allclose(found, expected, atol=0.03 if "dtype" in options else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_it_passes_its_trial_at_every_familys_head_size(heads):
    errors = attention_errors(
        Backend(PallasAttention()), jax.devices("cpu")[0], heads, "bfloat16", PASSES
    )
    assert max(errors.values()) < 0.6


def test_a_long_pack_is_read_in_tiles_that_keep_its_sequences_apart(monkeypatch):
    monkeypatch.setattr(pallas, "TILE_QUERIES", 1024)
    first = np.repeat([0, 30, 330], [30, 300, 260]).astype(np.int32)
    metadata = AttentionMetadata(np.zeros(1, np.int32), first[None])
    found, expected = (attention(b, metadata, [0]) for b in (PallasAttention(), AttentionBackend()))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_short_row_reads_no_block_past_its_length_beside_a_long_one():
    metadata = AttentionMetadata.causal(np.array([0, 254, 595], np.int32), 5)
    stale = np.arange(LENGTH) >= np.array([[1], [2], [3]]) * 256
    found = attention(PallasAttention(), metadata, None, stale=stale)
    np.testing.assert_allclose(found, attention(AttentionBackend(), metadata, None), atol=1e-5)
    assert np.isnan(attention(AttentionBackend(), metadata, None, stale=stale)).any()


def test_a_chunk_is_written_a_page_at_a_time_without_its_padding():
    backend, (old, new) = PallasAttention(), (normal(2, 3, n, 2, 16) for n in (LENGTH, 150))
    cache = filled_cache(backend, *old)
    cache = cache.replace(table=cache.table.at[2].set(0))
    metadata = AttentionMetadata.ragged(np.array([120, 560, 0]), np.array([150, 9, 40]), 150, 200)
    expected = cache.scatter(cache.keys, new[0].reshape(3, 150, -1), metadata)
    np.testing.assert_array_equal(backend.write(cache, *new, metadata).keys, expected)
