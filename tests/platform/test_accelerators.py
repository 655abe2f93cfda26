import jax
import pytest

from specformer_jax import SpecformerError
from specformer_jax.platform import accelerators
from specformer_jax.platform.accelerators import warn_of_idle_accelerator

VFIO_VENDOR = "sys/bus/pci/drivers/vfio-pci/0000:00:04.0/vendor"
CUDA_12, CUDA_13 = (["jax_plugins", f"jax_cuda{version}_plugin"] for version in (12, 13))


def gpu(driver, module="x86_64 Kernel Module"):
    version = f"NVRM version: NVIDIA UNIX {module}  {driver}  Tue Oct 8\nGCC version: 11.4.0\n"
    return {"dev/nvidia0": "", "proc/driver/nvidia/version": version}


@pytest.fixture
def warning(tmp_path, monkeypatch, caplog):
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def on_machine(files, installed, backend=lambda: "cpu"):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        monkeypatch.setattr(accelerators, "_is_installed", installed.__contains__)
        monkeypatch.setattr(jax, "default_backend", backend)
        warn_of_idle_accelerator(tmp_path)
        return caplog.text

    return on_machine


@pytest.mark.parametrize(
    ("files", "installed", "advice"),
    [
        ({"dev/nvidia0": ""}, [], "Run: pip install 'specformer-jax[cuda13]'"),
        (gpu("580.82.07", "Open Kernel Module for x86_64"), [], "[cuda13]"),
        (gpu("550.127.05"), [], "Run: pip install 'specformer-jax[cuda12]'"),
        (gpu("550.127.05"), CUDA_13, "jax-cuda13-pjrt && pip install 'specformer-jax[cuda12]'"),
        (gpu("550.127.05"), CUDA_12 + CUDA_13, "CUDA 13 needs driver 580, and this is 550"),
        (gpu("470.57.02"), CUDA_12, "Update it to 525 or later"),
        (gpu("580.82.07"), CUDA_13, "Check that nvidia-smi works"),
        ({"dev/accel0": ""}, [], "[tpu]"),
        ({VFIO_VENDOR: "0x1ae0\n"}, [], "[tpu]"),
    ],
)
def test_an_idle_accelerator_gets_a_warning_with_its_advice(warning, files, installed, advice):
    assert advice in warning(files, installed)


@pytest.mark.parametrize(
    ("files", "installed", "backend"),
    [
        (gpu("550.127.05"), CUDA_13, "gpu"),  # With NVIDIA's forward compatibility package.
        ({VFIO_VENDOR: "0x1ae0\n"}, ["libtpu"], "tpu"),
        ({"dev/nvidiactl": ""}, [], "cpu"),
        ({VFIO_VENDOR: "0x8086\n"}, [], "cpu"),
    ],
)
def test_one_that_is_used_or_absent_gets_none(warning, files, installed, backend):
    assert not warning(files, installed, lambda: backend)


@pytest.mark.parametrize(
    "variable", ["JAX_PLATFORMS=cpu", "CUDA_VISIBLE_DEVICES=", "SPECFORMER_DISTRIBUTED=1"]
)
def test_jax_is_not_started_if_told_to_leave_the_gpu_or_to_join(warning, variable, monkeypatch):
    monkeypatch.setenv(*variable.split("="))
    assert not warning(gpu("580.82.07"), CUDA_13, backend=pytest.fail)


def test_a_back_end_that_cannot_start_is_one_message(warning):
    def start():
        raise RuntimeError("Unable to initialize backend 'cuda':\nno supported devices")

    with pytest.raises(SpecformerError, match=r"JAX cannot start\. Unable .* no supported devices"):
        warning(gpu("580.82.07"), CUDA_13, start)
