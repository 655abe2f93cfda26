"""Which back end serves which devices."""

import functools
import logging
import os

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from specformer_jax.errors import SpecformerError
from specformer_jax.ops.attention.cudnn import CudnnAttention
from specformer_jax.ops.attention.trial import Heads, attention_fault
from specformer_jax.ops.backend import Backend, TpuBackend
from specformer_jax.ops.cpu import CpuBackend, KernelsUnavailableError, load_kernels

log = logging.getLogger(__name__)

# Query and key heads of a kernel's trial. An odd number leaves the cache's last tile part empty.
TRIAL_HEADS = 12, 3


def select_backend(mesh: Mesh, dtype: DTypeLike, head_dim: int) -> Backend:
    """The fastest back end for `mesh` that works, or plain XLA if SPECFORMER_BACKEND=xla."""
    platform, wanted = mesh.devices.flat[0].platform, wants_kernels()
    if platform == "cpu":
        if wanted and mesh.size == 1:
            try:
                return kernels_for(platform, dtype)
            except KernelsUnavailableError as reason:
                _warn_once(f"Using XLA, which is slower than the CPU kernels: {reason}")
        return Backend()
    if wanted and jnp.dtype(dtype) != jnp.float32:
        backend = kernels_for(platform, dtype)
        device = (mesh.local_devices or jax.local_devices())[0]
        if (fault := attention_fault(backend, device, Heads(*TRIAL_HEADS, head_dim))) is None:
            return backend
        _warn_once(f"Using XLA's attention, which is slower than {backend.attention.name}: {fault}")
    return Backend()


def wants_kernels() -> bool:
    wish = os.environ.get("SPECFORMER_BACKEND") or "auto"
    if wish not in ("auto", "xla"):
        raise SpecformerError(f"SPECFORMER_BACKEND is {wish!r}. Set it to auto or xla.")
    return wish == "auto"


def kernels_for(platform: str, dtype: DTypeLike) -> Backend:
    """The platform's own back end, untried. Those of accelerators are for bfloat16."""
    if platform == "cpu":
        load_kernels()
        return CpuBackend(in_bfloat16=jnp.dtype(dtype) != jnp.float32)
    if platform == "tpu":
        from specformer_jax.ops.attention.pallas import PallasAttention  # It is slow to import.

        return TpuBackend(PallasAttention())
    return Backend(CudnnAttention())


@functools.cache
def _warn_once(message: str) -> None:
    """One start selects several times: before and after a download, and for a draft model."""
    log.warning(message)
