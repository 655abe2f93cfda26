import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from specformer_jax.models.compute import Compute
from specformer_jax.ops import Backend
from specformer_jax.training.config import TrainSettings
from specformer_jax.training.optimizer import learning_rate, make_optimizer

SETTINGS = TrainSettings(weight_decay=0.1, max_gradient_norm=1e6)
RATE = learning_rate(SETTINGS, 100)
REFERENCES = {
    "muon": optax.contrib.muon(RATE, weight_decay=0.1, consistent_rms=0.2),
    "adamw": optax.adamw(RATE, b2=0.95, weight_decay=0.1),
}


def updates(optimizer, shape, steps=60):
    """The last one, by when optax's correction of Muon's first momenta has faded."""
    rng = np.random.default_rng(0)
    params = {"kernel": jnp.asarray(rng.normal(size=shape))}
    state = optimizer.init(params)
    step = jax.jit(optimizer.update)
    for _ in range(steps):
        gradient = {"kernel": jnp.asarray(rng.normal(size=shape))}
        update, state = step(gradient, state, params)
    return update["kernel"]


@pytest.mark.parametrize(("name", "tolerance"), [("muon", 0.02), ("adamw", 1e-5)])
@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_matrices_move_as_under_optaxs_own_optimiser(name, tolerance, shape):
    settings = SETTINGS.model_copy(update={"optimizer": name})
    ours = make_optimizer(settings, 100, Compute(Backend(), jnp.float32))
    found, expected = updates(ours, shape), updates(REFERENCES[name], shape)
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)
