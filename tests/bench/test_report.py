from types import SimpleNamespace

import pytest

from specformer_jax.bench.report import _verdicts
from specformer_jax.bench.timing import Spread


@pytest.mark.parametrize(
    ("rounds", "with_prompts", "ending"),
    [
        ([1.2, 1.3, 1.4], 1.1, "at 1.30x plain decoding."),
        ([0.9, 1.3, 1.4], 1.1, "the gain may be noise."),
        ([1.02], 1.01, "cannot tell that from noise."),
        ([1.01, 1.02, 1.03], 0.93, "it is slower, at 0.93x."),
        ([0.9, 0.99, 1.1], 0.9, "`--head none` selects."),
    ],
)
def test_a_verdict_claims_no_more_than_the_rounds_show(rounds, with_prompts, ending):
    result = SimpleNamespace(name="lookup", k=4, batch_size=1)
    speedups = {"speedup": Spread.of(rounds), "end_to_end_speedup": Spread.of([with_prompts])}
    assert _verdicts([(result, SimpleNamespace(**speedups))]).endswith(f"{ending}\n")
