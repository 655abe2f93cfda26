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

# Query and key heads of a kernel's trial.
TRIAL_HEADS = 8, 2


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
    if not wanted or jnp.dtype(dtype) == jnp.float32:
        return Backend()
    device = (mesh.local_devices or jax.local_devices())[0]
    heads, (best, *others) = Heads(*TRIAL_HEADS, head_dim), accelerator_kernels(platform)
    if (fault := attention_fault(best, device, heads)) is None:
        return best
    sound = (each for each in others if attention_fault(each, device, heads) is None)
    backend = next(sound, Backend())
    _warn_once(f"Using {backend.attention.name} in place of {best.attention.name}: {fault}")
    return backend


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
    return accelerator_kernels(platform)[0]


def accelerator_kernels(platform: str) -> list[Backend]:
    """The best first."""
    if platform != "tpu":
        return [Backend(CudnnAttention())]
    # Pallas is slow to import.
    from specformer_jax.ops.attention.pallas import PallasAttention
    from specformer_jax.ops.attention.ragged_paged import RaggedPagedAttention

    return [TpuBackend(RaggedPagedAttention()), TpuBackend(PallasAttention())]


@functools.cache
def _warn_once(message: str) -> None:
    """One start selects several times: before and after a download, and for a draft model."""
    log.warning(message)
