import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specformer_jax.drafters.base import DraftStep, Text
from specformer_jax.drafters.layers.matching import BLOCK
from specformer_jax.drafters.methods.lookup import LOOKUP, Lookup
from tests.support.engines import copied_token

CAPACITY = 40


@jax.jit
def propose(tokens, length):
    text, lookup = (
        Text(tokens[None], length[None], None),
        Lookup(LOOKUP.settings, None, None).bind({}),
    )
    chain, (state, carry) = [], lookup.begin((), text, 4)
    previous = text.tail(1)[:, 0]
    for j in range(4):
        draft, state, carry = lookup.draft(state, carry, DraftStep(text, j, previous, None))
        previous = draft.token
        chain.append(draft)
    return jax.tree.map(lambda *x: jax.numpy.concatenate(x), *chain)


def drafts(text, stale=0):
    tokens = np.array([*text, *[stale] * (CAPACITY - len(text))], np.int32)
    return propose(tokens, np.int32(len(text))).token.tolist()


@settings(max_examples=200)
@given(st.lists(st.integers(0, 2), min_size=2, max_size=CAPACITY - 1), st.integers(0, 2))
def test_the_draft_follows_the_longest_then_the_latest_match(text, stale):
    assert drafts(text, stale)[0] == copied_token(text)


@pytest.mark.parametrize("seed", range(5))
def test_a_search_of_several_blocks_finds_a_match_across_their_borders(seed):
    rng, size = np.random.default_rng(seed), 3 * BLOCK
    text = rng.integers(0, 200, rng.integers(BLOCK + 20, size - 1)).tolist()
    text[BLOCK - seed - 3 : BLOCK - seed + 3] = text[-6:]
    tokens = np.array([*text, *[0] * (size - len(text))], np.int32)
    assert (
        propose(tokens, np.int32(len(text))).token[0]
        == copied_token(text)
        == text[BLOCK - seed + 3]
    )


def test_later_drafts_go_on_from_earlier_ones():
    assert drafts([1, 2, 3, 4, 5, 6, 9, 2, 7, 1, 2]) == [3, 4, 5, 6]
    assert drafts([9, 1, 2, 3, 1]) == [2, 3, 1, 2]


def test_a_longer_match_is_surer():
    text = np.array([1, 2, 3, 4, 5, 6, 9, 1] + [0] * (CAPACITY - 8), np.int32)
    unmatched, matched = (propose(text, np.int32(length)).confidence for length in (7, 8))
    assert unmatched[0] < 0.05 < matched[0] < matched[1] < matched[2] < matched[3] < 1
