import jax
import pytest

from benchmarks.compilers.tpu import programs_of_check
from specformer_jax import SpecformerError
from specformer_jax.check.attention import HEADS
from specformer_jax.check.workload import Workload
from specformer_jax.models.chips import CHIPS, find_chip


@pytest.mark.parametrize(
    ("platform", "devices", "hosts", "free", "name", "mesh"),
    [
        ("gpu", 1, 1, CHIPS["h100"].usable_bytes, "qwen3-8b", "model=1"),
        ("gpu", 1, 1, 0.75 * 24e9, "smollm2-135m", "model=1"),
        ("tpu", 16, 4, CHIPS["v6e"].usable_bytes, "qwen3-8b", "model=2"),
        ("cpu", 3, 1, 1e12, "tiny", "model=1"),
    ],
)
def test_the_workload_is_the_largest_that_fits(platform, devices, hosts, free, name, mesh):
    workload = Workload.largest(platform, devices, hosts, free)
    assert (workload.name, workload.config.mesh) == (name, mesh)
    assert workload.config.train.batch_size % devices == 0


def test_a_full_device_is_explained():
    with pytest.raises(SpecformerError, match=r"only 0\.00 GB free"):
        Workload.largest("cpu", 1, 1, 1000)


def test_chips_are_known_by_the_names_that_jax_gives_them():
    kinds = ["TPU v5 lite", "TPU v5", "TPU v6 lite", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe"]
    assert list(map(find_chip, kinds)) == [*map(CHIPS.get, ["v5e", "v5p", "v6e", "h100"]), None]


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
def test_its_programs_lower_for_a_tpu(chip, posing_as_tpu):
    programs = programs_of_check(chip, jax.devices("cpu"))
    assert {heads.dim for heads in HEADS if f"attention, {heads}" in programs} == {64, 128, 256}
    for name, trace in programs.items():
        text = trace().lower(lowering_platforms=("tpu",)).as_text()
        assert ("tpu_custom_call" in text) == (name != "training, student"), name
