"""What a model takes of a device's memory, and what the device has."""

import math
import os
import statistics

import jax
import jax.numpy as jnp
import psutil
from jax.sharding import Mesh
from jaxtyping import PyTree

from specformer_jax.errors import SpecformerError
from specformer_jax.models.compute import Compute
from specformer_jax.models.config import ExpertsSpec, ModelConfig
from specformer_jax.models.mesh import model_axes
from specformer_jax.models.weights import (
    Weight,
    embedding_weight,
    embeds_from_lm_head,
    weight_table,
)
from specformer_jax.platform.cgroup import memory_left

BFLOAT16, FLOAT32 = 2, 4  # Bytes a weight.
# The share of a GPU that JAX takes by default, and the most that leaves room for CUDA itself.
DEFAULT_GPU_SHARE, MAX_GPU_SHARE = 0.75, 0.95


def free_bytes(mesh: Mesh) -> int:
    """On each of this host's devices. CPU devices share the host's memory, or the container's."""
    devices = mesh.local_devices or jax.local_devices()
    if stats := devices[0].memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return int(min(psutil.virtual_memory().available, memory_left())) // len(devices)


def count_bytes(tree: PyTree) -> int:
    """An array that is there twice, as a tied table may be, counts once."""
    leaves = {id(leaf): leaf for leaf in jax.tree.leaves(tree)}
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves.values())


def matrix_itemsize(config: ModelConfig, compute: Compute) -> float:
    """Of a matrix that is not quantised."""
    if config.stored_in_bfloat16:
        return compute.backend.bfloat16_itemsize(compute.precision)
    return jnp.dtype(compute.precision).itemsize


def loaded_bytes(config: ModelConfig, compute: Compute) -> int:
    """On each device."""
    itemsize, lm_head = matrix_itemsize(config, compute), weight_table(config)[-1]
    shares_table = embeds_from_lm_head(config, compute.shards)
    size = weight_bytes(config, compute.shards, itemsize, shares_table)
    has_copy = compute.copies_lm_head(config) and not _is_packed(lm_head, config)
    return size + (config.vocab_size * config.width if has_copy else 0)


def weight_bytes(
    config: ModelConfig, shards: int, itemsize: float, shares_table: bool = False
) -> int:
    """On each device, for a model axis of `shards` and unquantised matrices of `itemsize`.

    `shares_table`: the embedding serves as the LM head, as a quantised tied one does anyway.
    """
    weights = weight_table(config)
    if shares_table or (config.tied and shards == 1 and _is_packed(weights[-1], config)):
        weights.remove(embedding_weight(config))
    return sum(
        int(math.prod(weight.stored_shape(shards)) * _itemsize_of(weight, config, itemsize))
        // (shards if weight.split else 1)
        for weight in weights
    )


def mean_itemsize(config: ModelConfig, itemsize: float) -> float:
    """Of its matrices, if those that are not quantised have `itemsize`."""
    kernels = [weight for weight in weight_table(config) if weight.is_kernel]
    sizes = [_itemsize_of(weight, config, itemsize) for weight in kernels]
    return statistics.fmean(sizes, [math.prod(weight.stored_shape(1)) for weight in kernels])


def _itemsize_of(weight: Weight, config: ModelConfig, itemsize: float) -> float:
    if config.bits_per_weight and _is_packed(weight, config):
        return config.bits_per_weight / 8
    if weight.is_kernel:
        return itemsize
    return BFLOAT16 if weight.is_table and config.stored_in_bfloat16 else FLOAT32


def _is_packed(weight: Weight, config: ModelConfig) -> bool:
    if config.bits_per_weight is None:
        return False
    is_a_table = weight.is_table or weight.is_lm_head
    return not config.has_plain_tables if is_a_table else weight.is_kernel


def matrix_weights(config: ModelConfig, tokens: float = math.inf) -> int:
    """How many a pass over so many tokens reads, if they choose their experts at random.

    With one token they are the active weights, and by default all that are stored.
    """

    def share(experts: ExpertsSpec | None) -> float:
        return 1 - (1 - experts.per_token / experts.count) ** tokens if experts else 1

    kernels = (weight for weight in weight_table(config) if weight.is_kernel)
    return round(sum(math.prod(x.stored_shape(1)) * share(x.experts) for x in kernels))


def describe_experts(config: ModelConfig) -> str:
    stored, active = (matrix_weights(config, tokens) / 1e9 for tokens in (math.inf, 1))
    return f"{stored:,.1f} billion weights are stored, and {active:,.1f} billion active for a token"


def check_weights_fit(
    name: str, config: ModelConfig, compute: Compute, mesh: Mesh, lora_weights: int = 0
) -> None:
    """Of a LoRA's factors, one is sharded and one is not. Both count as whole, in float32."""

    def total(shards: int, itemsize: float) -> int:
        shares_table = embeds_from_lm_head(config, shards)
        return weight_bytes(config, shards, itemsize, shares_table) + lora_weights * FLOAT32

    itemsize, free = matrix_itemsize(config, compute), free_bytes(mesh)
    needed = loaded_bytes(config, compute) + lora_weights * FLOAT32
    if needed <= free:
        return
    remedies = ["Use a machine with more memory"]
    if total(compute.shards, BFLOAT16) <= free:
        remedies.append("set the dtype to bfloat16")
    axes = [n for n in model_axes(config) if total(n, itemsize) <= free]
    if axes and mesh.devices.flat[0].platform != "cpu":
        remedies.append(f"spread them over {axes[0]} devices with the mesh model={axes[0]}")
    experts = f" All experts count: {describe_experts(config)}." if config.has_experts else ""
    raise SpecformerError(
        f"The weights of {name} need {needed / 1e9:.1f} GB a device, and {free / 1e9:.1f} GB is "
        f"free.{experts} {_larger_gpu_share(mesh, needed - free) or ', or '.join(remedies)}."
    )


def _larger_gpu_share(mesh: Mesh, missing: int) -> str | None:
    """How to find the missing bytes, if they are on the GPU and JAX has not taken them."""
    device = (mesh.local_devices or jax.local_devices())[0]
    if device.platform != "gpu" or not (stats := device.memory_stats()):
        return None
    older = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses to start with both.
    variable = older if os.environ.get(older) else "XLA_CLIENT_MEM_FRACTION"
    share = float(os.environ.get(variable) or DEFAULT_GPU_SHARE)
    if missing > stats["bytes_limit"] * (MAX_GPU_SHARE / share - 1):
        return None
    return f"JAX has taken only {share:.0%} of the GPU's memory: set {variable}={MAX_GPU_SHARE}"
