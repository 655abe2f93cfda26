"""Bfloat16 weights in twelve bits must be the same weights, whatever their values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specformer_jax.models.memory import count_bytes
from specformer_jax.ops.cpu import CpuBackend, load_kernels

INPUTS, OUTPUTS = 256, 70


@pytest.fixture
def backend():
    if not load_kernels().has_twelve_bits():
        pytest.skip("this processor keeps bfloat16 as it is")
    with jax.default_device(jax.devices("cpu")[0]):
        yield CpuBackend()


def weights(outputs=OUTPUTS, inputs=INPUTS):
    return np.random.default_rng(0).normal(size=(outputs, inputs)).astype(np.float32)


def packed(backend, matrix):
    return backend.pack(jnp.asarray(matrix, jnp.bfloat16), jnp.float32)


def is_in_twelve_bits(panels):
    return panels.data.dtype == jnp.uint16


def assert_unchanged(backend, matrix, in_twelve_bits):
    matrix = matrix.astype(jnp.bfloat16).astype(np.float32)
    panels = packed(backend, matrix)
    assert is_in_twelve_bits(panels) == in_twelve_bits
    product = backend.linear(jnp.eye(matrix.shape[1]), panels, jnp.float32)
    np.testing.assert_array_equal(product, matrix.T)
    rows = backend.embed(panels, jnp.arange(len(matrix)), jnp.float32)
    np.testing.assert_array_equal(rows, matrix)


def test_every_code_comes_back_in_every_place_of_a_line(backend):
    sizes = np.arange(112 << 7, 128 << 7, dtype=np.uint16)
    values = np.concatenate([sizes, sizes | 0x8000]).view(jnp.bfloat16)
    assert_unchanged(backend, np.stack([np.roll(values, i) for i in range(32)]), True)


@pytest.mark.parametrize("size", [1e-30, 1e-3, 1, 1e37])
def test_small_weights_zeros_and_unlike_columns_come_back(backend, size):
    matrix = weights() * size
    matrix[3], matrix[40] = 0, matrix[40] * 1e-4  # Tokens that were never trained.
    matrix[:8, 5], matrix[69, 255], matrix[33, 0] = 0, -1e-7 * size, 3e-6 * size
    assert_unchanged(backend, matrix, True)


def test_a_pruned_matrix_stays_in_16_bits(backend):
    assert_unchanged(backend, weights() * (np.arange(INPUTS) % 4 < 2), False)


def test_so_does_one_with_a_weight_that_dwarfs_its_column(backend):
    matrix = weights()
    matrix[69, 9] = 1e12
    assert_unchanged(backend, matrix, False)


def test_and_one_with_a_column_of_subnormals(backend):
    matrix = weights()
    matrix[5] = 1e-39
    assert not is_in_twelve_bits(packed(backend, matrix))


@pytest.mark.parametrize(("zeros", "fits"), [(INPUTS // 8, True), (INPUTS // 8 + 1, False)])
def test_the_list_of_small_weights_is_never_overrun(backend, zeros, fits):
    matrix = np.ones((OUTPUTS, INPUTS), np.float32)
    matrix[31, :zeros] = 0
    assert_unchanged(backend, matrix, fits)


@pytest.mark.parametrize("damage", [np.nan, np.inf])
@pytest.mark.parametrize("where", [np.s_[50, 7], np.s_[50]], ids=["weight", "column"])
def test_damage_is_not_hidden(backend, damage, where):
    matrix = weights()
    matrix[where] = damage
    product = backend.linear(jnp.ones((1, INPUTS)), packed(backend, matrix), jnp.float32)
    np.testing.assert_array_equal(product[0, 50], damage)


def test_a_row_is_exact_and_has_the_same_bits_in_any_batch(backend):
    matrix, x = weights().astype(jnp.bfloat16), weights(101)
    matrix[::9, 2], x[:, 2] = 0, 3e4  # A massive activation, which these columns ignore.
    panels = packed(backend, matrix)
    whole = backend.linear(x, panels, jnp.float32)
    assert is_in_twelve_bits(panels)
    np.testing.assert_allclose(whole[:, ::9], x @ matrix[::9].astype(float).T, 1e-5, 1e-4)
    for rows in range(1, 23):
        np.testing.assert_array_equal(backend.linear(x[:rows], panels, jnp.float32), whole[:rows])


def test_it_takes_what_was_foreseen(backend):
    matrix = weights(320, 2048)
    foreseen = backend.bfloat16_itemsize(jnp.float32) * matrix.size
    assert count_bytes(packed(backend, matrix)) == pytest.approx(foreseen, rel=0.01)
    assert foreseen < 0.8 * 2 * matrix.size
