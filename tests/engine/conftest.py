"""Engines are shared, since compiling one costs far more than any test of it."""

import functools

import pytest

from specformer_jax.drafters.registry import DEFAULT_KIND
from specformer_jax.models.loader import TargetModel
from tests.support.engines import DRAFT_MODEL, ScriptedPolicy, make_engine, unrounded_heads
from tests.support.reference import load_reference


@pytest.fixture(scope="session")
def model(tiny_model):
    return TargetModel.open(str(tiny_model), "float32")


@pytest.fixture(scope="session")
def reference(tiny_model):
    return load_reference(tiny_model)


@pytest.fixture(scope="session")
def plain(model):
    return make_engine(model, "none", k=0, batch_size=8)


@pytest.fixture(scope="session")
def wide_engine(model):
    """For a drafter's name, an engine of 8 rows at k = 4. It drafts as a mesh would."""

    @functools.cache
    def engine(drafter):
        # Copies take seconds to compile, and join every drafter alike.
        is_alone = drafter not in ("lookup", DRAFT_MODEL, DEFAULT_KIND)
        with unrounded_heads():
            return make_engine(model, drafter, k=4, batch_size=8, drafts_alone=is_alone)

    return engine


@pytest.fixture(scope="session")
def narrow_engine(model):
    """For a drafter's name, an engine of one row that follows a script of k from 0 to 3."""
    return functools.cache(lambda name: make_engine(model, name, 3, 1, policy=ScriptedPolicy))


@pytest.fixture(scope="session")
def shared_engine(model):
    """For a drafter's name, an engine of 4 rows that shares out 1.5 drafts a row."""
    return functools.cache(lambda name: make_engine(model, name, 4, 4, draft_budget=1.5))


@pytest.fixture(scope="session")
def lookup(wide_engine):
    return wide_engine("lookup")
