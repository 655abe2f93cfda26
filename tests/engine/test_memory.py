"""The table of n-grams, against counts kept in a dict."""

from collections import Counter, defaultdict

import jax
import numpy as np
import pytest

from specformer_jax import Sampling
from specformer_jax.engine.speculation import memory
from specformer_jax.engine.speculation.memory import DOUBT, LONGEST_NGRAM, AnswerMemory, Sharing
from specformer_jax.protocol.request import Request

SCOPE = (1, 2)


def table_of(answers, prompt_length):
    remembered, table = AnswerMemory(), np.zeros((memory.SLOTS, 4), np.uint32)
    for tokens in answers:
        for update in remembered.add(SCOPE, tokens, prompt_length):
            table[update.slots] = update.entries
    return jax.numpy.asarray(table)


def recalled(table, tails, scope=SCOPE):
    return jax.device_get(memory.recall(table, np.uint32([scope]), np.int32(tails)))


def test_it_recalls_the_commonest_token_with_its_share():
    rng = np.random.default_rng(0)
    answers = rng.choice([0, 1, 70_000], (3, 180), p=[0.6, 0.3, 0.1]).tolist()
    counts = defaultdict(Counter)
    for tokens in answers:
        for i in range(LONGEST_NGRAM, len(tokens)):
            for size in DOUBT:
                counts[tuple(tokens[i - size : i])][tokens[i]] += 1
    tails = rng.choice([0, 1, 70_000], (200, LONGEST_NGRAM), p=[0.6, 0.3, 0.1]).tolist()
    drafts = recalled(table_of(answers, LONGEST_NGRAM), tails)

    def chance(tail, token):
        seen = {size: counts[tuple(tail[-size:])] for size in DOUBT}
        return max(own[token] / (own.total() + DOUBT[size]) for size, own in seen.items())

    best = [max(chance(tail, token) for token in (0, 1, 70_000)) for tail in tails]
    # A few entries have lost their slots to others.
    assert np.isclose(drafts.confidence, best).mean() > 0.97
    assert np.isclose(list(map(chance, tails, drafts.token.tolist())), best).mean() > 0.97


def test_a_full_table_has_the_latest_answer_and_nothing_for_another_scope(monkeypatch):
    monkeypatch.setattr(memory, "SLOTS", 2**12)
    answers = np.random.default_rng(0).integers(50_000, size=(40, 132))
    table = table_of(answers.tolist(), LONGEST_NGRAM)
    first, latest = np.lib.stride_tricks.sliding_window_view(answers[[0, -1]], 33, axis=1)
    assert (recalled(table, latest[:, :-1]).token == latest[:, -1]).all()
    assert (recalled(table, first[:, :-1]).token == first[:, -1]).mean() < 0.1
    for other in ((1, 3), (2**20, 2), memory.NO_SCOPE):
        assert not recalled(table, latest[:, :-1], other).confidence.any()


@pytest.mark.parametrize("sharing", Sharing)
def test_different_keys_never_share_a_scope(sharing):
    keys = [(None, None), ("a", None), (None, "a"), ("a", "b"), ("ab", None), ("None", None)]
    requests = [Request(0, 0, [1], Sampling(), cache_salt=s, prompt_cache_key=k) for s, k in keys]
    scopes = [sharing.scope_for(request) for request in requests]
    without = {Sharing.NONE: len(keys), Sharing.BY_KEY: 1, Sharing.ALL: 0}[sharing]
    assert scopes[:without] == [memory.NO_SCOPE] * without
    assert len(set(scopes[without:]) - {memory.NO_SCOPE}) == len(keys) - without
