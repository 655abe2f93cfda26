import pytest

from specformer_jax.bench.limits import Limits, roofline_speedup
from specformer_jax.models.loader import TargetModel


@pytest.mark.parametrize(("batch_size", "expected"), [(1, 3), (20, 3), (50, 1.2), (400, 0.6)])
def test_drafts_are_free_until_the_pass_is_bound_by_arithmetic(tiny_model, batch_size, expected):
    model = TargetModel.open(str(tiny_model), "bfloat16")
    limits = Limits(bytes_per_second=1e9, flops_per_second=100e9)
    bound = roofline_speedup(limits, model, batch_size, k=4, tokens_per_step=3)
    assert bound == pytest.approx(expected)
