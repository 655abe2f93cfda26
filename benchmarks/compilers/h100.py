"""An H100 to compile for, our own count of the kernels that XLA cannot see into, and its speed."""

from collections.abc import Iterable
from pathlib import Path

from jax.experimental import topologies
from jax.sharding import Mesh

from benchmarks.compilers.hlo import Array, Instruction
from benchmarks.compilers.programs import DTYPE
from benchmarks.compilers.traffic import Kernel
from specformer_jax.models.chips import CHIPS
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.mesh import make_mesh
from specformer_jax.ops.grouped import HopperProduct
from specformer_jax.ops.select import kernels_for

CHIP, BACKEND = CHIPS["h100"], kernels_for("gpu", DTYPE)
CONFIGS = Path(__file__).parents[2] / "configs"
_TARGET = Path(__file__).with_suffix(".txtpb")
# Half of the L2 cache, since its two partitions may hold the same data.
MAX_CACHED = 25 * 2**20

# Milliseconds of a plain step and of one with `--k 4`, by batch. They were measured on an H100 with
# version 0.1.0, for Qwen3-8B's shape at a context of 512.
MEASURED = {1: (7.2, 8.3), 32: (8.6, 10.9), 64: (10.3, 14.6), 128: (13.1, 24.0)}
# Fitted to those: the shares of the quoted rates that a kernel reaches, and its fixed cost.
BANDWIDTH_SHARE, ARITHMETIC_SHARE, LAUNCH_SECONDS = 0.75, 0.65, 1e-6


def mesh_of(model: ModelConfig, shards: int = 1, replicas: int = 1) -> Mesh:
    gpus = topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET.read_text(), topology=f"1x1x{replicas * shards}"
    )
    return make_mesh({"data": replicas, "model": shards}, model, gpus.devices)


def seconds_of(kernels: Iterable[Kernel]) -> float:
    """Each is bound by its bytes or by its arithmetic, and none overlaps another.

    Activations cost as much as other bytes, since that fits the measured times better.
    """
    bandwidth = BANDWIDTH_SHARE * CHIP.bytes_per_second
    arithmetic = ARITHMETIC_SHARE * CHIP.flops_per_second
    return sum(
        k.launches * (LAUNCH_SECONDS + max((k.moved + k.cached) / bandwidth, k.flops / arithmetic))
        for k in kernels
    )


def own_count(
    call: Instruction, operands: list[Array], positions: int, drafter_positions: int
) -> tuple[dict[int, float], float] | None:
    """The positions are those that the target's and the drafter's attention see."""
    target = call.find('custom_call_target="([^"]*)"')
    if target.startswith("__cudnn$fmha"):
        return _attention(operands, drafter_positions if "/draft/" in call.scope else positions)
    return _experts(operands) if target.startswith("mosaic_gpu") else None


def _attention(operands: list[Array], positions: int) -> tuple[dict[int, float], float]:
    """cuDNN reads the keys and values of each live page once, and as much of the mask."""
    queries, keys, *_ = operands
    (rows, time, _, dim), (_, page_size, kv_heads, _) = queries.dims, keys.dims
    live = -(-positions // page_size) * page_size
    pages = rows * live * kv_heads * dim
    return {1: pages, 2: pages, 3: rows * time * live}, 4 * queries.size * live


def _experts(operands: list[Array]) -> tuple[dict[int, float], float]:
    """Mosaic GPU's kernel reads every expert, and multiplies at least a tile of rows by each."""
    _, rows, stack, *_ = operands
    (experts, inputs, outputs), block = stack.dims, HopperProduct.BLOCK
    tiles = rows.dims[0] // block + experts - 1
    return {}, 2 * tiles * block * inputs * outputs
