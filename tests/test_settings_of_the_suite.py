import os

import jax
import pytest


@pytest.mark.gpu
def test_only_the_gpu_subset_leaves_jax_its_own_devices_and_compiler(pytestconfig):
    is_subset = pytestconfig.option.markexpr == "gpu"
    assert ("--xla_backend_optimization_level=0" in os.environ.get("XLA_FLAGS", "")) != is_subset
    assert is_subset or jax.default_backend() == "cpu"
