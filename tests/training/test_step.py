"""The sharded, sliced step against a plain mean over all anchors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specformer_jax.distill.corpus import Sequences
from specformer_jax.drafters.frozen_embeddings import frozen_embeddings
from specformer_jax.drafters.initial import trainable
from specformer_jax.drafters.registry import DEFAULT_KIND
from specformer_jax.drafters.training_batch import is_anchor
from specformer_jax.models.loader import TargetModel
from specformer_jax.training.batch_source import BatchSource
from specformer_jax.training.packing import Packer
from specformer_jax.training.step import Student
from tests.support.engines import lively_head

LENGTH, SLICE = 32, 8
# Tokens, and how many of them are the prompt. A pack has from 0 to 29 anchors.
ROWS = [(32, 2), (20, 19), (14, 5), (16, 8), (30, 25), (31, 9), (9, 3), (28, 11)]


def uneven_packs():
    rng = np.random.default_rng(0)
    rows = [(rng.integers(97, 103, size), np.arange(size) >= prompt) for size, prompt in ROWS]
    packer = Packer(Sequences.of(rows), LENGTH)
    return packer.packs(range(len(packer)))


def setting(folder, mesh):
    model = TargetModel.open(str(folder), "float32", mesh, jax.devices("cpu"))
    head = lively_head(DEFAULT_KIND, model, depth=2, vocabulary=128)
    drafter = trainable(head.settings, model.config)
    params = jax.tree.map(np.float32, head.params)
    batches = BatchSource(model, drafter.aux_layers, SLICE)(uneven_packs())
    student = Student(drafter, None, model.mesh, SLICE)
    return student, (params, frozen_embeddings(model, head.vocabulary, drafter.compute), batches)


@pytest.fixture(scope="module")
def expected(tiny_model):
    student, inputs = setting(tiny_model, "data=1")

    def mean_loss(params, frozen, batches):
        def losses(batch):
            def score(drafter):
                return drafter.score(drafter.encode(batch), batch, jnp.arange(LENGTH)).loss

            return student.drafter.apply({"params": params, "frozen": frozen}, method=score)

        return jax.lax.map(losses, batches).mean(where=is_anchor(batches.is_answer))

    return jax.device_get(jax.jit(jax.value_and_grad(mean_loss))(*inputs))


@pytest.mark.parametrize("mesh", ["data=1", "data=8", "data=2,model=3"])
def test_loss_and_gradient_do_not_depend_on_the_devices(tiny_model, expected, mesh):
    student, inputs = setting(tiny_model, mesh)
    loss, gradient = jax.device_get(jax.jit(student.loss_and_gradient)(*inputs))
    assert loss == pytest.approx(expected[0], rel=1e-5)
    for found, wanted in zip(*map(jax.tree.leaves, (gradient, expected[1])), strict=True):
        assert np.linalg.norm(found - wanted) < 1e-3 * np.linalg.norm(wanted)
