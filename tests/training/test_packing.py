import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from specformer_jax.distill.corpus import Sequences
from specformer_jax.training.packing import Packer

LENGTH = 24


@given(st.lists(st.integers(2, LENGTH), min_size=1, max_size=40), st.integers(0, 9))
def test_an_epoch_holds_each_sequence_once_and_whole(sizes, seed):
    rows = [(np.full(size, i + 1), np.arange(size) > 0) for i, size in enumerate(sizes)]
    packer = Packer(Sequences.of(rows), LENGTH)
    packs = packer.batch(1, len(packer), seed)

    for i, size in enumerate(sizes):
        pack, place = np.nonzero(packs.tokens == i + 1)
        assert len(set(pack)) == 1
        assert place.tolist() == list(range(place[0], place[0] + size))
        assert set(packs.first[pack, place]) == {place[0]}
    assert packs.is_answer.sum() == sum(sizes) - len(sizes)


def test_the_order_changes_with_the_epoch_and_not_with_the_batch_size():
    rows = [(np.full(LENGTH, i), np.arange(LENGTH) > 0) for i in range(9)]
    packer = Packer(Sequences.of(rows), LENGTH)
    order = packer.batch(0, 18, 0).tokens[:, 0].tolist()
    assert order[:9] != order[9:]
    assert order == [i for step in range(9) for i in packer.batch(step, 2, 0).tokens[:, 0]]
