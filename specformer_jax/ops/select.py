"""Which back end serves which devices."""

import logging
import os

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from specformer_jax.errors import SpecformerError
from specformer_jax.ops.cpu import CpuBackend, KernelsUnavailableError, load_kernels
from specformer_jax.ops.cudnn import CudnnBackend, cudnn_fault
from specformer_jax.ops.xla import Backend

log = logging.getLogger(__name__)

CPU_PREFILL_CHUNK = 36


def select_backend(mesh: Mesh, dtype: DTypeLike, head_dim: int) -> Backend:
    """The fastest back end for `mesh`, or plain XLA if SPECFORMER_BACKEND=xla."""
    wish = os.environ.get("SPECFORMER_BACKEND") or "auto"
    if wish not in ("auto", "xla"):
        raise SpecformerError(f"SPECFORMER_BACKEND is {wish!r}. Set it to auto or xla.")
    device, narrow = mesh.devices.flat[0], jnp.dtype(dtype) != jnp.float32
    if device.platform == "cpu":
        if wish == "auto" and mesh.size == 1:
            try:
                load_kernels()
                return CpuBackend(CPU_PREFILL_CHUNK, may_round=narrow)
            except KernelsUnavailableError as reason:
                log.warning("Using XLA, which is slower than the CPU kernels: %s", reason)
        return Backend(CPU_PREFILL_CHUNK)
    if wish == "auto" and narrow and device.platform == "tpu":
        from specformer_jax.ops.pallas import PallasBackend  # Pallas is slow to import.

        return PallasBackend()
    if wish == "auto" and narrow:
        if (fault := cudnn_fault(mesh.local_devices[0], head_dim)) is None:
            return CudnnBackend()
        log.warning("Using XLA's attention, which is slower than cuDNN's: %s", fault)
    return Backend()
