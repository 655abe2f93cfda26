"""Every back end against float64 numpy, and the promises of the CPU kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from specformer_jax.models.layers.basic import as_table
from specformer_jax.ops import AttentionMetadata, Backend, rotation_at
from specformer_jax.ops.attention.cudnn import CudnnAttention
from specformer_jax.ops.cache import NULL_PAGE
from specformer_jax.ops.cpu import CpuBackend, load_kernels
from tests.support.pages import filled_cache, of_sequences

LENGTH = 300
AMX_INPUTS = 128  # AMX takes only a whole number of its tiles.
CLOSE = {"rtol": 2e-5, "atol": 2e-5}


@pytest.fixture
def kernels():
    load_kernels()
    with jax.default_device(jax.devices("cpu")[0]):
        yield CpuBackend()


@pytest.fixture(params=["kernels", "xla"])
def backend(request):
    return request.getfixturevalue("kernels") if request.param == "kernels" else Backend()


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def product(backend, x, matrix):
    packed = backend.pack(jnp.asarray(matrix), jnp.float32)
    return np.asarray(jax.jit(backend.linear, static_argnums=2)(x, packed, jnp.float32))


def attention(backend, queries, keys, values, metadata, sequences=None):
    """Writes `keys` and `values` of [sequence, LENGTH, heads, dim] to a new cache, and reads it."""

    @jax.jit
    def run(queries, keys, values, metadata, sequences):
        cache = of_sequences(filled_cache(backend.attention, keys, values), sequences)
        return backend.attention.attend(queries, cache, metadata)

    return np.asarray(run(queries, keys, values, metadata, sequences), np.float32)


def exact_attention(queries, keys, values, start, window, sequences):
    result = np.zeros(queries.shape)
    group = queries.shape[2] // keys.shape[2]
    for row, t, head in np.ndindex(queries.shape[:3]):
        end = start[row] + t + 1
        seen = sequences[row], slice(max(end - (window or end), 0), end), head // group
        scores = keys[seen].astype(float) @ queries[row, t, head] / queries.shape[-1] ** 0.5
        weights = np.exp(scores - scores.max())
        result[row, t, head] = weights @ values[seen] / weights.sum()
    return result


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "stored"),
    [
        ((1,), 1, 1, np.float32),
        ((2, 3), 17, 33, jnp.bfloat16),
        ((25,), 18, 33, jnp.bfloat16),
        ((13,), 64, 32, np.float16),
        ((), 50, 259, jnp.bfloat16),
        ((211,), 31, 95, np.float32),
        *(((rows,), AMX_INPUTS, 70, jnp.bfloat16) for rows in (1, 5, 6, 11, 107)),
    ],
)
def test_linear(backend, rows, inputs, outputs, stored):
    x, matrix = normal(*rows, inputs), normal(outputs, inputs, seed=1, dtype=stored)
    expected = x.astype(float) @ matrix.astype(float).T
    np.testing.assert_allclose(product(backend, x, matrix), expected, **CLOSE)


@pytest.mark.parametrize("stored", [np.float32, np.float16, jnp.bfloat16])
def test_weights_keep_every_stored_bit(backend, stored):
    matrix = normal(45, 22, dtype=stored)
    found = product(backend, np.eye(22, dtype=np.float32), matrix)
    np.testing.assert_array_equal(found, matrix.T.astype(np.float32))


@pytest.mark.parametrize("size", [22, AMX_INPUTS])
def test_inputs_keep_every_bit(backend, size):
    x = normal(13, size) * np.geomspace(1e-20, 1e20, size, dtype=np.float32)
    np.testing.assert_array_equal(product(backend, x, np.eye(size, dtype=jnp.bfloat16)), x)


@pytest.mark.parametrize("used", [0, 1, 6, 99])
def test_padding_changes_no_other_rows_product(kernels, used):
    x, matrix = normal(7, 18), normal(33, 18, dtype=jnp.bfloat16)
    found = kernels.linear(x, kernels.pack(jnp.asarray(matrix), jnp.float32), jnp.float32, used)
    np.testing.assert_array_equal(found[:used], product(kernels, x, matrix)[:used])


def test_bfloat16_weights_stay_narrow_in_memory(kernels):
    packed = kernels.pack(jnp.ones((64, 8), jnp.bfloat16), jnp.float32)
    assert packed.data.nbytes == 64 * 8 * (1.5 if load_kernels().has_twelve_bits() else 2)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("rows", "size"), [(13, 150), (13, AMX_INPUTS), (301, AMX_INPUTS)])
def test_asked_for_bfloat16_the_kernels_round_inputs_but_not_sums(rows, size):
    x, matrix = normal(rows, size, dtype=jnp.bfloat16).astype(np.float32), normal(33, size)
    expected = x.astype(float) @ matrix.astype(jnp.bfloat16).astype(float).T
    np.testing.assert_allclose(product(CpuBackend(in_bfloat16=True), x, matrix), expected, **CLOSE)


@pytest.mark.parametrize(("inputs", "outputs"), [(4, 1), (52, 70), (30, 33), (576, 40)])
def test_a_drafters_product_is_right_within_7_bits(backend, inputs, outputs):
    x = normal(27, inputs) * np.geomspace(1e-6, 1e6, 27, dtype=np.float32)[:, None]
    matrix = normal(outputs, inputs, seed=1) * np.geomspace(1e-3, 1, outputs)[:, None]
    x[3], matrix[1:2] = 0, 0
    packed = backend.pack_int8(jnp.asarray(matrix, jnp.float32), jnp.float32)
    found = jax.jit(backend.linear, static_argnums=2)(x, packed, jnp.float32)
    sizes = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(matrix, axis=1))
    assert (np.abs(found - x.astype(float) @ matrix.T) <= 0.065 * sizes / inputs**0.5).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_a_drafters_largest_bytes_do_not_overflow(kernels, sign):
    packed = kernels.pack_int8(jnp.ones((3, 4096)), jnp.float32)
    found = kernels.linear(jnp.full((1, 4096), sign, jnp.float32), packed, jnp.float32)
    np.testing.assert_allclose(found, np.full((1, 3), sign * 4096), **CLOSE)


@pytest.mark.parametrize("stored", [np.float32, jnp.bfloat16])
def test_embed(backend, stored):
    table, tokens = normal(9, 37, dtype=stored), np.array([[8, 0, 3], [3, 1, 50]])
    found = jax.jit(backend.embed, static_argnums=2)(as_table(table), tokens, jnp.float32)
    np.testing.assert_array_equal(found, table[tokens.clip(max=8)].astype(np.float32))


@pytest.mark.parametrize("half", [1, 16, 21])
def test_rotate(backend, half):
    x, positions = normal(2, 3, 5, 2 * half), np.array([[0, 1, 2], [7, 8, 9]])
    frequencies = np.linspace(1, 0.01, half, dtype=np.float32)
    turns = np.exp(1j * positions[..., None, None] * frequencies.astype(float))
    expected = (x[..., :half] + 1j * x[..., half:]) * turns
    found = jax.jit(lambda x, at: backend.rotate(x, rotation_at(at, frequencies)))(x, positions)
    np.testing.assert_allclose(found, np.concatenate([expected.real, expected.imag], -1), **CLOSE)


@pytest.mark.parametrize(("rows", "hidden", "size"), [(1, 1, 1), (3, 37, 100), (70, 96, 3)])
def test_swiglu(backend, rows, hidden, size):
    gate, up = normal(2, rows, hidden) * size
    expected = gate / (1 + np.exp(-gate.astype(float))) * up
    found = jax.jit(backend.swiglu)(np.concatenate([gate, up], axis=-1))
    np.testing.assert_allclose(found, expected, **CLOSE)


@pytest.mark.parametrize("size", [1, 17, 1025])
def test_softmax(backend, size):
    x = 30 * normal(3, 2, size) - 1000
    x[..., 1::4] = -np.inf
    weights = np.exp(x.astype(float) - x.max(axis=-1, keepdims=True))
    np.testing.assert_allclose(
        backend.softmax(x), weights / weights.sum(-1, keepdims=True), **CLOSE
    )


@pytest.mark.parametrize("scale_shape", [(1,), (7,), (64,), (83,), (3, 37)])
def test_rms_norm(backend, scale_shape):
    x, scale = normal(2, 3, scale_shape[-1]) * 30, normal(*scale_shape)
    x[0, 0] = 0
    expected = x / np.sqrt(np.mean(x.astype(float) ** 2, axis=-1, keepdims=True) + 0.5) * scale
    found = jax.jit(backend.rms_norm, static_argnums=2)(x, scale, 0.5)
    np.testing.assert_allclose(found, expected, **CLOSE)


@pytest.mark.parametrize(
    ("time", "heads", "kv_heads", "dim", "window", "sequences"),
    [
        (1, 1, 1, 2, None, None),
        (5, 9, 3, 64, None, [3, 0, 2]),
        (37, 2, 2, 40, 7, None),
        (3, 14, 1, 6, 130, [1, 3, 0]),
    ],
)
def test_attention(backend, time, heads, kv_heads, dim, window, sequences):
    start = np.array([0, 127, LENGTH - time], np.int32)
    queries = normal(3, time, heads, dim) * 3
    keys, values = normal(2, 4 if sequences else 3, LENGTH, kv_heads, dim)
    metadata = AttentionMetadata.causal(start, time, window)
    found = attention(
        backend, queries, keys, values, metadata, sequences and np.array(sequences, np.int32)
    )
    expected = exact_attention(queries, keys, values, start, window, sequences or range(3))
    np.testing.assert_allclose(found, expected, **CLOSE)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("time", "dim", "window"), [(1, 64, None), (6, 42, 8)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_cache_of_16_bits_is_rounded_to_the_nearest(time, dim, window, dtype):
    start, queries = np.array([0, 127, LENGTH - time], np.int32), normal(3, time, 4, dim) * 3
    stored = normal(2, 3, LENGTH, 2, dim)
    found = attention(
        CpuBackend(in_bfloat16=dtype == jnp.bfloat16, caches_float16=dtype == jnp.float16),
        queries,
        *stored,
        AttentionMetadata.causal(start, time, window),
    )
    rounded = stored.astype(dtype).astype(np.float32)
    expected = exact_attention(queries, *rounded, start, window, range(3))
    np.testing.assert_allclose(found, expected, **CLOSE)


def test_attention_survives_scores_far_apart(backend):
    start, queries = np.array([LENGTH - 2], np.int32), normal(1, 2, 2, 8) * 1e4
    keys, values = normal(2, 1, LENGTH, 2, 8)
    found = attention(backend, queries, keys, values, AttentionMetadata.causal(start, 2))
    expected = exact_attention(queries, keys, values, start, None, [0])
    np.testing.assert_allclose(found, expected, **CLOSE)


def test_a_write_touches_only_its_own_tokens_and_never_the_null_page(backend):
    keys, values = normal(2, 3, LENGTH, 2, 10)
    new_keys, new_values = normal(2, 3, 5, 2, 10)
    start, counts = np.array([30, LENGTH - 5, 7], np.int32), np.array([5, 3, 5], np.int32)
    before = of_sequences(filled_cache(backend.attention, keys, values), [2, 0, 1])
    idle_last = before.replace(table=before.table.at[2].set(NULL_PAGE))
    metadata = AttentionMetadata.ragged(start, counts, 5, 15)
    found = jax.jit(backend.attention.write)(idle_last, new_keys, new_values, metadata)

    keys, values = keys.copy(), values.copy()
    for stored, new in ((keys, new_keys), (values, new_values)):
        stored[2, 30:35], stored[0, -5:-2] = new[0], new[1, :3]
    expected = filled_cache(backend.attention, keys, values)
    np.testing.assert_array_equal(found.keys, expected.keys)
    np.testing.assert_array_equal(found.values, expected.values)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("stored", "in_bfloat16"), [(np.float32, False), (jnp.bfloat16, False), (jnp.bfloat16, True)]
)
@pytest.mark.parametrize("size", [78, AMX_INPUTS])
def test_a_rows_product_has_the_same_bits_in_any_batch(stored, in_bfloat16, size):
    kernels = CpuBackend(in_bfloat16=in_bfloat16)
    x, matrix = normal(130, size), normal(70, size, dtype=stored)
    together = product(kernels, x, matrix)
    for rows in (1, 2, 5, 12, 13, 97):
        np.testing.assert_array_equal(product(kernels, x[-rows:], matrix), together[-rows:])


@pytest.mark.parametrize("pack", ["pack", "pack_int8"])
def test_a_low_rank_update_is_exact_and_the_same_in_any_batch(kernels, pack):
    x, a, b = normal(13, 44), normal(7, 44, seed=1), normal(150, 7, seed=2)
    b[:40, 3:] = b[40:110] = b[110:, :3] = 0  # Three fused projections, of which two are adapted.
    base = getattr(kernels, pack)(jnp.array(normal(150, 44, seed=3), jnp.bfloat16), jnp.float32)
    matrix = kernels.add_low_rank(base, jnp.array(a), jnp.array(b), jnp.float32)
    assert matrix.update[1].shape[1] == 4  # Of B's seven rows, no panel reads more.
    whole = kernels.linear(x, matrix, jnp.float32)
    expected = kernels.linear(x, base, jnp.float32) + x @ a.T @ b.T
    np.testing.assert_allclose(whole, expected, atol=3e-5)
    for rows in (slice(count, 2 * count) for count in range(1, 7)):
        np.testing.assert_array_equal(kernels.linear(x[rows], matrix, jnp.float32), whole[rows])


@pytest.mark.parametrize("window", [None, 40])
def test_a_query_has_the_same_bits_in_any_batch_and_block(kernels, window):
    start, queries = np.array([3, 90], np.int32), normal(2, 11, 6, 24)
    keys, values = normal(2, 2, LENGTH, 2, 24)
    together = attention(
        kernels, queries, keys, values, AttentionMetadata.causal(start, 11, window)
    )
    for t in (0, 6, 10):
        metadata = AttentionMetadata.causal(start[1:] + t, 1, window)
        alone = attention(kernels, queries[1:, t, None], keys[1:], values[1:], metadata)
        np.testing.assert_array_equal(alone[0, 0], together[1, t])


@pytest.mark.parametrize(("pages", "start"), [([1, 3], 31), ([-1, 1], 0), ([1, 2], -1)])
def test_kernels_refuse_positions_outside_the_cache(kernels, pages, start):
    attention, new = kernels.attention, normal(1, 2, 1, 8)
    cache = attention.new_cache(3, 1, 8, jnp.float32).replace(table=np.array([pages], np.int32))
    metadata = AttentionMetadata.causal(np.array([start], np.int32), 2)
    with pytest.raises(jax.errors.JaxRuntimeError, match="outside the cache"):
        jax.block_until_ready(attention.write(cache, new, new, metadata))
    with pytest.raises(jax.errors.JaxRuntimeError, match="outside the cache"):
        jax.block_until_ready(attention.attend(new, cache, metadata))


def test_a_new_pool_is_zero_and_takes_no_memory_until_it_is_written(kernels):
    before, sizes = psutil.Process().memory_info().rss, (3, 1500, 2**28, 2**28)
    arrays = jax.jit(lambda: [kernels.zeros((size,), jnp.float32) for size in sizes])()
    assert not any(np.asarray(x)[ends].any() for x in arrays for ends in np.s_[:2000, -2000:])
    assert psutil.Process().memory_info().rss - before < 2**29


@pytest.mark.gpu
@pytest.mark.parametrize("sequences", [None, [2], [3, 0, 2]])
@pytest.mark.parametrize(
    ("time", "heads", "kv_heads", "dim", "window"),
    [(1, 9, 3, 64, None), (5, 32, 8, 128, None), (3, 2, 2, 8, 40), (256, 4, 2, 128, None)],
)
def test_cudnn_attention_equals_xlas(sequences, time, heads, kv_heads, dim, window):
    if jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")
    start = np.array([LENGTH - time, 0, 17, 40], np.int32)[: len(sequences or range(4))]
    queries = normal(len(start), time, heads, dim, dtype=jnp.bfloat16)
    keys, values = normal(2, 4, LENGTH, kv_heads, dim, dtype=jnp.bfloat16)
    inputs = (
        queries,
        keys,
        values,
        AttentionMetadata.causal(start, time, window),
        sequences and np.array(sequences),
    )
    found, expected = (attention(b, *inputs) for b in (Backend(CudnnAttention()), Backend()))
    np.testing.assert_allclose(found, expected, rtol=0.02, atol=0.02)
