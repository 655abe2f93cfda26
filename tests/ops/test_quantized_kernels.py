"""The CPU's quantised products against float64 NumPy, and their promises."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specformer_jax.ops.cpu import CpuBackend, load_kernels
from specformer_jax.ops.cpu.quantized import in_four_bits
from specformer_jax.ops.quantized import Quantized
from tests.support.quantized import FORMATS, random_quantized

INPUTS = 192
KINDS = {name: kind for name, kind in FORMATS.items() if not kind.get("is_reordered")} | {
    "8 bits by group, offsets": {"bits": 8, "block": 32, "has_offsets": True},
    "5 bits, two levels": {"bits": 5, "block": 64, "group": 32, "has_offsets": True},
}
KERNELS = CpuBackend()


@pytest.fixture(autouse=True)
def on_the_cpu():
    load_kernels()
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def product(x, *parts):
    return np.asarray(KERNELS.linear(jnp.asarray(x), KERNELS.pack_quantized(parts), jnp.float32))


def whole_numbers(rows, shift=0):
    """Activations that rounding to 8 bits leaves as they are, with another scale in each group."""
    rng = np.random.default_rng(rows)
    groups = rng.integers(-127, 128, (rows, INPUTS // 32, 32))
    groups[..., 5], groups[..., 20] = -127, 127
    groups += shift
    scales = 2.0 ** rng.integers(-9, -5, (*groups.shape[:2], 1))
    return (groups * scales).reshape(rows, INPUTS).astype(np.float32)


@pytest.mark.parametrize("kind", KINDS)
def test_a_product_is_that_of_the_widened_weights_in_any_batch(kind):
    matrix, x = random_quantized((75, INPUTS), **KINDS[kind]), whole_numbers(131)
    y = product(x, matrix)
    np.testing.assert_allclose(y, x.astype(float) @ matrix.widened().T, atol=2e-5)
    x = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
    assert np.array_equal(product(x, matrix)[70:73], product(x[70:73], matrix))


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_gives_its_weights_bit_for_bit(kind):
    matrix = random_quantized((75, INPUTS), **KINDS[kind])
    # K types have subnormal float16 scales as a rule, and XLA's threads flush subnormals.
    matrix = replace(matrix, scales=matrix.scales / 256)
    rows = KERNELS.embed(KERNELS.pack_quantized([matrix]), jnp.arange(75), jnp.float32)
    assert np.array_equal(rows, matrix.widened())


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_and_inputs_do_not_saturate(bits, sign):
    codes = np.full((75, INPUTS), 2**bits - 1, np.uint8)
    matrix = Quantized(codes, bits, 32, np.ones((75, INPUTS // 32), np.float16))
    y = product(np.full((3, INPUTS), sign * 127, np.float32), matrix)
    assert (y == sign * 127 * (2**bits - 1) * INPUTS).all()


def test_parts_of_any_formats_and_sizes_are_joined():
    parts = [random_quantized((9 + 7 * i, INPUTS), **x) for i, x in enumerate(KINDS.values())]
    x, whole = whole_numbers(3), np.vstack([part.widened() for part in parts])
    np.testing.assert_allclose(product(x, *parts), x.astype(float) @ whole.T, atol=2e-5)


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("shift", [-127, 40])
def test_the_bytes_span_a_lopsided_groups_own_range(bits, shift):
    matrix, x = random_quantized((75, INPUTS), bits, 32, has_offsets=True), whole_numbers(3, shift)
    np.testing.assert_allclose(product(x, matrix), x.astype(float) @ matrix.widened().T, atol=1e-4)


def test_an_outlier_coarsens_only_its_own_group():
    matrix, x = random_quantized((75, INPUTS), bits=8, block=32), whole_numbers(3)
    matrix.codes[:, :32] = matrix.zero
    x[:, 0] = 2.0**8
    np.testing.assert_allclose(product(x, matrix), x @ matrix.widened().T, atol=1e-3)


@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_alone(damage):
    x = whole_numbers(3)
    x[1, 40], x[2] = damage, 0
    y = product(x, random_quantized((75, INPUTS), bits=4, block=32))
    assert np.isfinite(y[0]).all()
    assert not np.isfinite(y[1]).any()
    assert np.abs(y[2]).max() < 1e-20


def test_the_kernels_decline_inputs_that_fill_no_groups():
    assert KERNELS.pack_quantized([random_quantized((8, 48), bits=8)]) is None


def test_four_bits_fit_better_than_a_grid_over_each_groups_range():
    weights = np.random.default_rng(0).standard_t(6, (40, 9 * 32)).astype(jnp.bfloat16)
    weights[0], weights[1] = 0, 3
    groups = weights.astype(np.float32).reshape(40, -1, 32)[2:]
    grid_error = (np.ptp(groups, axis=-1) / 15) ** 2 / 12 * 30 / 32
    errors = in_four_bits(weights).widened() - weights
    assert np.abs(errors[:2]).max() < 1e-6
    assert np.mean(errors[2:] ** 2) < 0.95 * grid_error.mean()
