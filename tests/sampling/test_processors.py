"""When a step may go without all but the largest logit."""

import numpy as np
import pytest

from specformer_jax import Sampling
from specformer_jax.ops import Backend
from specformer_jax.sampling.metadata import SamplingMetadata
from specformer_jax.sampling.penalties import DraftedText
from specformer_jax.sampling.processors import BatchSampler, LogitsProcessors, allow_all

LENGTH = 5


def needs_only_argmax(temperature=0, applies=False, min_length=0, masks=None):
    """For a plain greedy row beside one with these settings."""
    sampling = SamplingMetadata.of([Sampling(), Sampling(temperature=temperature)])
    processors = LogitsProcessors.none(2)
    processors.applies[1], processors.min_length[1] = applies, min_length
    text = DraftedText(np.zeros((2, 8), int), np.full(2, LENGTH), np.zeros((2, 0), int))
    return BatchSampler(sampling, processors, text, masks, np.isnan, Backend()).needs_only_argmax


def test_greedy_rows_that_may_end_need_only_the_argmax():
    assert needs_only_argmax(min_length=LENGTH)


@pytest.mark.parametrize(
    "row",
    [
        {"temperature": 0.1},
        {"applies": True},
        {"min_length": LENGTH + 1},
        {"masks": allow_all(2, 9)},
    ],
)
def test_one_row_that_may_pick_another_token_needs_every_logit(row):
    assert not needs_only_argmax(**row)
