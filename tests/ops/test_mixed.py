import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specformer_jax.ops import Backend
from specformer_jax.ops.cpu import load_kernels
from specformer_jax.ops.cpu.mixed import MixedCpuBackend


def backend_for(in_bytes):
    if not load_kernels().byte_weight_offset() and in_bytes:
        pytest.skip("This processor has no 8-bit products.")
    return MixedCpuBackend(in_bytes=in_bytes)


def gradients(backend, loss, x, matrix):
    def of_product(x, matrix):
        return loss(backend.linear(x, matrix, jnp.float32)).sum()

    inputs = jax.device_put((x, matrix), jax.devices("cpu")[0])
    return jax.jit(jax.grad(of_product, (0, 1)))(*inputs)


@pytest.mark.parametrize(("in_bytes", "tolerance"), [(False, 0.02), (True, 0.05)])
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(24, 40), (59, 64), (70, 33), (36, 300), (64, 128)]
)
def test_products_have_the_float32_gradient_within_rounding(inputs, outputs, in_bytes, tolerance):
    rng = np.random.default_rng(0)
    problem = jnp.sin, rng.normal(size=(3, 15, inputs)), rng.normal(size=(inputs, outputs)) / 8
    results = gradients(backend_for(in_bytes), *problem), gradients(Backend(), *problem)
    for mixed, exact in zip(*results, strict=True):
        assert 0 < np.linalg.norm(mixed - exact) < tolerance * np.linalg.norm(exact)


def test_in_8_bits_a_gradients_small_entries_still_count():
    weights = np.random.default_rng(0).uniform(0, 0.002, (64, 2048)).astype(np.float32)
    weights[:, 0] = 1  # So the others are under half a step.
    ones = np.ones((64, 4)), np.ones((4, 2048))
    by_x, _ = gradients(backend_for(True), lambda y: y * weights, *ones)
    assert by_x.mean() == pytest.approx(weights.sum(axis=1).mean(), rel=0.02)


def test_in_8_bits_a_nan_is_not_lost():
    x = np.ones((8, 8))
    x[2, 3] = np.nan
    assert all(np.isnan(g).any() for g in gradients(backend_for(True), jnp.sin, x, np.eye(8)))
