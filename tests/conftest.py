import gc
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import hypothesis
import jax
import pytest

from specformer_jax.platform.machine import remember_compilations
from tests.support.checkpoints import SMOLLM, write_tiny_model

# Tiny models spend their time compiling, and this more than halves it.
QUICK_COMPILER = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
if jax.__version_info__ < (0, 11):  # Later ones lack this flag, and abort on one that they lack.
    QUICK_COMPILER += " --xla_cpu_use_fusion_emitters=false"
# Kept between runs, so that kernels and programs are compiled once.
os.environ.setdefault("SPECFORMER_CACHE", str(Path(__file__).parents[1] / ".test_cache"))
remember_compilations()
# With `-m gpu` these are under `jax.devices("cpu")`.
jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """All but `-m gpu` runs on the CPU, whatever the machine has. JAX has not started yet."""
    if config.option.markexpr == "gpu":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Tests start processes.
        return
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILER)
    # Tracing and lowering are most of the rest.
    gc.set_threshold(100_000)
    frames = os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    jax.config.update("jax_traceback_in_locations_limit", int(frames))
    jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama that fits a model axis of 2, 3 or 6. Do not change it."""
    return write_tiny_model(tmp_path_factory.mktemp("tiny_model"))


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """Tiny models, each as a folder and as the GGUF file that llama.cpp's converter made of it."""
    folder = tmp_path_factory.mktemp("converted")
    shutil.unpack_archive(Path(__file__).parent / "references" / "gguf.zip", folder)
    return folder


@pytest.fixture
def posing_as_tpu(monkeypatch):
    """For lowering, in which JAX's kernel asks what chip it is for."""
    from jax.experimental.pallas import tpu

    chip = partial(tpu.get_tpu_info_for_chip, tpu.ChipVersion.TPU_V6E, 1)
    monkeypatch.setitem(sys.modules[tpu.ChipVersion.__module__].registry, "cpu", chip)


@pytest.fixture(scope="session")
def smollm():
    """The real model's name. Tests that use it get the `network` mark."""
    return SMOLLM


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "smollm" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.network)
