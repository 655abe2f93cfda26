"""Notices a machine whose accelerator JAX does not use."""

import importlib.util
import logging
import os
import re
from pathlib import Path

from specformer_jax.errors import SpecformerError

log = logging.getLogger(__name__)

_GOOGLE_PCI_VENDOR = "0x1ae0"
# The oldest NVIDIA driver for each version of CUDA, from JAX's installation guide.
_OLDEST_DRIVER = {13: 580, 12: 525}


def warn_of_idle_accelerator(root: Path = Path("/")) -> None:
    if fault := idle_accelerator(root):
        log.warning("Warning: %s", fault)


def idle_accelerator(root: Path = Path("/")) -> str | None:
    """The cause and the fix, unless JAX uses the accelerator or was told to leave it."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return None
    if _has_gpu(root) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        name, package, advice = "an NVIDIA GPU", "jax_plugins", _gpu_advice(root)
    elif _has_tpu(root):
        name, package, advice = "a TPU", "libtpu", "Run: pip install 'specformer-jax[tpu]'"
    else:
        return None
    if _is_installed(package) and not _jax_is_on_the_cpu():
        return None
    return f"this machine has {name}, but JAX runs on the CPU. {advice}"


def _jax_is_on_the_cpu() -> bool:
    import jax

    if os.environ.get("SPECFORMER_DISTRIBUTED") == "1" and not jax.distributed.is_initialized():
        return False  # Asking would start JAX before the hosts could join up.
    try:
        return jax.default_backend() == "cpu"
    except RuntimeError as error:
        raise SpecformerError(f"JAX cannot start. {' '.join(str(error).split())}") from error


def _gpu_advice(root: Path) -> str:
    file = root / "proc/driver/nvidia/version"
    found = re.search(r"NVRM.*? (\d{3,})\.\d", file.read_text()) if file.exists() else None
    driver = int(found[1]) if found else max(_OLDEST_DRIVER.values())
    fitting = [cuda for cuda, oldest in _OLDEST_DRIVER.items() if driver >= oldest]
    installed = [cuda for cuda in _OLDEST_DRIVER if _is_installed(f"jax_cuda{cuda}_plugin")]
    if not fitting:
        return f"Its driver is {driver}. Update it to {_OLDEST_DRIVER[12]} or later."
    install = f"pip install 'specformer-jax[cuda{fitting[0]}]'"
    if not installed:
        return f"Run: {install}"
    if (cuda := installed[0]) not in fitting:  # Of two, JAX loads the newer.
        return (
            f"CUDA {cuda} needs driver {_OLDEST_DRIVER[cuda]}, and this is {driver}. Run: "
            f"pip uninstall jax-cuda{cuda}-plugin jax-cuda{cuda}-pjrt && {install}"
        )
    return (
        "Check that nvidia-smi works, and that LD_LIBRARY_PATH holds no other CUDA. A GPU older "
        "than Turing needs the extra cuda12."
    )


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _has_gpu(root: Path) -> bool:
    return any(root.glob("dev/nvidia[0-9]*"))


def _has_tpu(root: Path) -> bool:
    """Older TPUs have device files of their own. Newer ones share VFIO with other hardware."""
    vendors = root.glob("sys/bus/pci/drivers/vfio-pci/*/vendor")
    return any(root.glob("dev/accel[0-9]*")) or any(
        vendor.read_text().strip() == _GOOGLE_PCI_VENDOR for vendor in vendors
    )
