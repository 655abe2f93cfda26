"""Accelerators as their makers quote them, for planning without one."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    memory_bytes: float
    bytes_per_second: float
    # Dense, in bfloat16.
    flops_per_second: float
    # What JAX calls it, as a regular expression.
    device_kind: str
    # The runtime keeps the rest. On a GPU this is JAX's default, which the user can raise.
    usable_share: float = 0.97

    @property
    def usable_bytes(self) -> float:
        return self.memory_bytes * self.usable_share


CHIPS = {
    "v5e": Chip(16 * 2**30, 819e9, 197e12, "TPU v5( lite|e)"),
    "v5p": Chip(95 * 2**30, 2765e9, 459e12, "TPU v5p?"),
    "v6e": Chip(32 * 2**30, 1640e9, 918e12, "TPU v6( lite|e)"),
    "a100": Chip(80 * 2**30, 2039e9, 312e12, "NVIDIA A100-SXM4-80GB", usable_share=0.75),
    "h100": Chip(80 * 2**30, 3350e9, 989e12, "NVIDIA H100 80GB HBM3", usable_share=0.75),
}


def find_chip(device_kind: str) -> Chip | None:
    return next((c for c in CHIPS.values() if re.fullmatch(c.device_kind, device_kind)), None)
