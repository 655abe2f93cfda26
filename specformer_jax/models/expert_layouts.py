"""Checkpoints store experts in several ways. All are read under Qwen3's names, one at a time."""

import re
from typing import NamedTuple

ROUTERS = ".mlp.gate.weight", ".shared_expert_gate.weight", ".router.proj.weight"
_RENAMED = {
    # Granite.
    r"\.block_sparse_moe\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
    r"\.block_sparse_moe\.output_linear\.weight$": ".mlp.experts.down_proj",
    r"\.block_sparse_moe\.router(\.layer)?\.": ".mlp.gate.",
    # Mixtral.
    r"\.block_sparse_moe\.": ".mlp.",
    r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
    r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
    r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
}
# The matrices of an expert that a fused tensor holds, one below the other.
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class ExpertView(NamedTuple):
    """One expert's matrix within a fused tensor, which is [experts, out, in]."""

    fused: str
    expert: int
    first_row: int
    shape: tuple[int, int]

    def within_fused(self, part: tuple[slice, ...]) -> tuple[slice, ...]:
        start, stop, _ = part[0].indices(self.shape[0])
        rows = slice(self.first_row + start, self.first_row + stop)
        return slice(self.expert, self.expert + 1), rows, *part[1:]


def common_name(name: str) -> str:
    if "block_sparse_moe" in name or ".experts." in name:
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
    return name


def expert_views(name: str, shape: tuple[int, ...]) -> dict[str, ExpertView]:
    """What the tensor holds, if it is a fused one."""
    module, _, kind = name.rpartition(".")
    if not (module.endswith(".experts") and kind in _FUSED and len(shape) == 3):
        return {}
    rows = shape[1] // len(_FUSED[kind])
    return {
        f"{module}.{expert}.{matrix}.weight": ExpertView(name, expert, i * rows, (rows, shape[2]))
        for expert in range(shape[0])
        for i, matrix in enumerate(_FUSED[kind])
    }
