"""An LM head's 8-bit copy rules tokens out, and must never change which one is likeliest."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specformer_jax.ops.cpu import CpuBackend, load_kernels

WIDTH, TOKENS = 128, 1000


@pytest.fixture(params=[False, True], ids=["float32", "bfloat16"])
def backend(request):
    if not load_kernels().byte_weight_offset():
        pytest.skip("this processor has no 8-bit products")
    with jax.default_device(jax.devices("cpu")[0]):
        yield CpuBackend(in_bfloat16=request.param)


def screened_and_full(backend, x, matrix, only_argmax=True):
    """With the copy, even on a processor where it would not pay."""
    matrix, x = jnp.asarray(matrix), jnp.asarray(x, jnp.float32)
    copy = backend.pack_int8(matrix, jnp.float32)
    packed = replace(backend.pack(matrix, jnp.float32), int8_copy=copy)
    screened = backend.linear_for_argmax(x, packed, None, jnp.bool(only_argmax))
    return np.asarray(screened), np.asarray(backend.linear(x, packed, jnp.float32))


def assert_same_argmax(screened, full):
    np.testing.assert_array_equal(screened.argmax(axis=1), full.argmax(axis=1))
    np.testing.assert_array_equal(screened.max(axis=1), full.max(axis=1))
    assert (screened >= full).all()


@pytest.mark.parametrize("stored", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(("rows", "outlier"), [(1, 1), (7, 30), (40, 1)])
def test_it_finds_the_same_token_from_a_few_exact_logits(backend, rows, outlier, stored):
    rng = np.random.default_rng(rows)
    x, matrix = rng.normal(size=(rows, WIDTH)), rng.normal(size=(TOKENS, WIDTH)).astype(stored)
    x[:, 3] *= outlier
    screened, full = screened_and_full(backend, x, matrix)
    assert_same_argmax(screened, full)
    assert (screened == full).mean() < 0.3


@pytest.mark.parametrize("spread", [0, 1e-6, 1e-3])
@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e25])
def test_tokens_that_8_bits_cannot_tell_apart(backend, spread, size):
    rng = np.random.default_rng(0)
    matrix = (rng.normal(size=WIDTH) + spread * rng.normal(size=(TOKENS, WIDTH))).astype(np.float32)
    assert_same_argmax(*screened_and_full(backend, size * rng.normal(size=(9, WIDTH)), matrix))


def test_a_token_whose_weights_are_all_rounded_down_still_wins(backend):
    unit = load_kernels().byte_weight_offset() - 1
    matrix = np.zeros((TOKENS, WIDTH), np.float32)
    matrix[:, 0], matrix[5, 1:60], matrix[900, 1:] = unit, 1, 0.499
    screened, full = screened_and_full(backend, np.ones((1, WIDTH)), matrix)
    assert_same_argmax(screened, full)
    assert screened.argmax() == 900


@pytest.mark.parametrize("damage", [np.nan, np.inf])
@pytest.mark.parametrize("damaged", ["input", "weight"])
def test_damage_is_not_hidden(backend, damaged, damage):
    x, matrix = np.ones((2, WIDTH)), np.random.default_rng(0).normal(size=(TOKENS, WIDTH))
    (x if damaged == "input" else matrix[700:])[1, 9] = damage
    screened, _ = screened_and_full(backend, x, matrix.astype(np.float32))
    assert not (screened[1] < np.inf).all()


def test_unless_only_the_argmax_is_wanted_every_logit_is_exact(backend):
    rng = np.random.default_rng(0)
    x, matrix = rng.normal(size=(3, WIDTH)), rng.normal(size=(TOKENS, WIDTH)).astype(np.float32)
    np.testing.assert_array_equal(*screened_and_full(backend, x, matrix, only_argmax=False))
