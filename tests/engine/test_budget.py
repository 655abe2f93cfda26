"""Sharing out a budget of drafts, against a search over every way to do it."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specformer_jax.engine.speculation.budget import DraftBudget, StepShape

ROWS, K, ROOM = 3, 3, 6
SHAPE = StepShape(ROWS, K, ROOM)
share = jax.jit(DraftBudget.share)
# Few values, so that ties are common.
CONFIDENCE = st.sampled_from([0, 0.25, 0.5, 1, 1])


@given(
    st.lists(CONFIDENCE, min_size=ROWS * K, max_size=ROWS * K),
    st.lists(st.sampled_from([0, 0, 0.125, 0.75]), min_size=ROOM, max_size=ROOM),
    st.integers(0, 3),
)
def test_no_other_shares_gain_more_after_their_price(confidence, steps_of_price, per_row):
    cumulative_acceptance, cost = (
        np.reshape(confidence, (ROWS, K)).cumprod(1),
        np.cumsum([0, *steps_of_price]),
    )

    def gain(counts):
        return (
            sum(cumulative_acceptance[row, :n].sum() for row, n in enumerate(counts))
            - cost[sum(counts)]
        )

    most = min(per_row * ROWS, ROOM)
    allowed = [c for c in itertools.product(range(K + 1), repeat=ROWS) if sum(c) <= most]
    found = tuple(
        share(
            DraftBudget.of(SHAPE, per_row=per_row, cost=cost), cumulative_acceptance, ROWS, 0
        ).tolist()
    )
    assert found in allowed
    assert gain(found) == max(map(gain, allowed))


@pytest.mark.parametrize(("per_row", "running"), [(0.3, 1), (0.5, 3), (1.7, 3), (2, 3)])
def test_fractions_of_a_draft_add_up_over_the_steps(per_row, running):
    budget, sure = DraftBudget.of(SHAPE, per_row=per_row), np.ones((ROWS, K))
    total = sum(share(budget, sure, running, step).sum() for step in range(10**6 - 50, 10**6 + 50))
    assert total == round(100 * per_row * running)


def test_chains_grow_only_while_some_row_is_sure_enough():
    budget = DraftBudget.of(SHAPE, chain_cost=0.2, cost=0.1 * np.arange(ROOM + 1))
    assert budget.pays_to_go_on(np.array([0.1, 0.6, 0]), 0, budget.chain_cost)
    assert not budget.pays_to_go_on(np.array([0.1, 0.3, 0]), 0, budget.chain_cost)


def test_a_chain_grows_by_what_its_next_draft_costs_and_not_by_the_mean():
    budget = DraftBudget.of(SHAPE, cost=np.maximum(np.arange(ROOM + 1) - 2, 0))
    pays = [budget.pays_to_go_on(np.array([0.3]), drafted, 0.1) for drafted in (0, 1, 2, 10 * ROOM)]
    assert pays == [True, True, False, False]
