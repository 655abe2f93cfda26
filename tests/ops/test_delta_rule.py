"""The chunked delta rule, against its definition."""

import jax
import numpy as np
import pytest

from specformer_jax.ops.delta_rule import delta_rule


def inputs_for(time, spread):
    """With a small `spread` the keys are nearly equal, and the system is at its worst."""
    rng = np.random.default_rng(0)
    state, values = rng.normal(size=(2, 3, 8, 4)), rng.normal(size=(2, 3, time, 4))
    queries, keys = 1 + spread * rng.normal(size=(2, 2, 3, time, 8))
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    log_alpha, beta = -rng.uniform(0, 0.01, (2, 3, time)), rng.uniform(0.9, 1, (2, 3, time))
    return [x.astype(np.float32) for x in (state, queries, keys, values, log_alpha, beta)]


@pytest.mark.parametrize(("time", "spread"), [(2, 3), (5, 3), (36, 3), (64, 0.01)])
def test_it_equals_the_rule_token_by_token(time, spread):
    state, queries, keys, values, log_alpha, beta = inputs = inputs_for(time, spread)
    found = np.asarray(jax.jit(delta_rule)(*inputs)[0])
    state = state.astype(np.float64)
    for t in range(time):
        state *= np.exp(log_alpha[:, :, t, None, None])
        error = values[:, :, t] - np.einsum("rhk,rhkv->rhv", keys[:, :, t], state)
        state += np.einsum("rhk,rhv->rhkv", keys[:, :, t], beta[:, :, t, None] * error)
        expected = np.einsum("rhk,rhkv->rhv", queries[:, :, t], state)
        np.testing.assert_allclose(found[:, :, t], expected, atol=1e-4)


def test_it_calls_no_library_that_could_wait_for_xlas_threads():
    program = jax.jit(delta_rule).trace(*inputs_for(300, 1)).lower(lowering_platforms=("cpu",))
    assert "custom_call" not in program.as_text()
