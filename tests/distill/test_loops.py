from hypothesis import given
from hypothesis import strategies as st

from specformer_jax.distill.loops import GRAM, LoopFinder


def loop_start(tokens):
    finder = LoopFinder()
    finder.update(tokens)
    return finder.start


@given(st.integers(0, 100), st.integers(1, 40))
def test_a_loop_is_cut_just_after_its_first_round(before, period):
    tokens = [*range(1000, 1000 + before), *list(range(period)) * (200 // period)]
    assert loop_start(tokens) == before + period + GRAM - 1


def test_a_numbered_list_of_one_sentence_is_a_loop():
    tokens = [token for number in range(100, 130) for token in (number, *range(16))]
    assert 17 < loop_start(tokens) < 34


def test_a_long_answer_may_restate_a_passage():
    assert loop_start([*range(500), *range(100, 180), *range(600, 700)]) is None


@given(st.lists(st.integers(0, 1), max_size=300), st.integers(1, 40))
def test_the_pieces_do_not_matter(tokens, piece):
    finder = LoopFinder()
    for end in range(0, len(tokens) + piece, piece):
        finder.update(tokens[:end])
    assert finder.start == loop_start(tokens)
