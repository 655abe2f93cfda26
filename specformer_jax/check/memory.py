"""The memory that was really taken, beside the estimates that runs are refused or let in by."""

import resource
import sys

import jax

from specformer_jax.check.finding import Finding
from specformer_jax.check.workload import Workload
from specformer_jax.models.memory import count_bytes, loaded_bytes
from specformer_jax.training.planning.cost_model import CostModel

# How far an estimate may fall short. A GPU's compiler also takes memory, to try kernels out.
MAX_OVER_ESTIMATE, COMPILER_BYTES = 1.25, 2**30


def check_memory(workload: Workload) -> Finding:
    """It must follow training, and nothing larger: a device's record of its peak is never reset."""
    peak, devices = device_peak(), jax.device_count()
    costs = CostModel.on_chips(workload.config, workload.whole, devices, jax.process_count())
    estimate = int(sum(costs.training().values()))
    taken = "Training took" if peak else "The whole process, with its compiler, took"
    measured = peak or _process_peak()
    summary = f"{taken} {_size(measured)}. Training's estimate is {_size(estimate)} a device."
    faults = [summary] if peak and peak > MAX_OVER_ESTIMATE * estimate + COMPILER_BYTES else []

    model = workload.load(workload.shallow)
    held = count_bytes([x.addressable_shards[0].data for x in jax.tree.leaves(model.params)])
    foreseen = loaded_bytes(model.config, model.compute)
    if held > MAX_OVER_ESTIMATE * foreseen:
        faults.append(f"Weights take {_size(held)} a device. The estimate is {_size(foreseen)}.")
    return Finding.of(
        faults,
        summary,
        **{"device_peak_bytes" if peak else "process_peak_bytes": measured},
        estimated_training_bytes=estimate,
        weight_bytes=held,
        estimated_weight_bytes=foreseen,
    )


def device_peak() -> int | None:
    """Of the fullest device. A CPU keeps no record. A TPU counts programs' scratch apart."""
    records = filter(None, (device.memory_stats() for device in jax.local_devices()))
    peaks = (r["peak_bytes_in_use"] + r.get("peak_bytes_reserved", 0) for r in records)
    return max(peaks, default=None)


def _process_peak() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
