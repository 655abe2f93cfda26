"""One greedy decode step on a TPU: its traffic with main memory, and its arithmetic.

XLA's `cost_analysis` cannot say. It counts a loop's body once however often it turns, the dearest
branch of a conditional, a whole table for each lookup in it, and on-chip memory with the rest.
So this adds up the compiled program's own instructions.
"""

import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^()]*)\)(.*)")
_ARRAY = re.compile(r"(pred|[a-z]+\d+)\[([\d,]*)\](\{[^}]*\})?")
# These only name memory, or finish a transfer that was counted when it started.
_FREE = re.compile(r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|.*-done")


class Instruction(NamedTuple):
    shape: str
    op: str
    operands: list[str]
    attributes: str

    def called(self, key: str) -> str:
        return re.findall(rf"{key}=\{{?%([^\s,}}]+)", self.attributes)[0]


def array_bytes(shape: str, *, on_chip_too: bool = False) -> list[int]:
    """Of each array in a shape. `S(n)` in a layout marks on-chip memory."""
    return [
        math.prod(map(int, re.findall(r"\d+", dims))) * int(re.sub(r"\D", "", kind) or 8) // 8
        if on_chip_too or "S(" not in layout
        else 0
        for kind, dims, layout in _ARRAY.findall(shape)
    ]


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Instruction]] = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(", line):
                current = self.computations["entry" if header[1] else header[2]] = {}
            elif match := _INSTRUCTION.match(line):
                name, shape, op, operands, attributes = match.groups()
                current[name] = Instruction(
                    shape, op, re.findall(r"[\w.-]+", _bare(operands)), attributes
                )

    def step_bytes(self) -> float:
        return max(map(self._total, self._outer_loops()))

    def step_flops(self) -> float:
        """Of the matrix products, and of the attention kernel at its most."""
        return max(map(self._flops, self._outer_loops()))

    def _outer_loops(self) -> list[str]:
        return [i.called("body") for i in self.computations["entry"].values() if i.op == "while"]

    def _flops(self, name: str) -> float:
        computation, total = self.computations[name], 0.0
        for i in computation.values():
            if i.op == "while":
                total += self._turns(i) * self._flops(i.called("body"))
            elif i.op == "fusion":
                total += self._flops(i.called("calls"))
            elif i.op == "convolution":  # The compiler writes every product as one.
                labels = re.findall(r"dim_labels=\w+_(\w+)->", i.attributes)[0]
                depth = dims(computation[i.operands[1]].shape)[labels.index("i")]
                total += 2 * depth * math.prod(dims(i.shape)) * _window_in_use(i)
            elif kernel := re.search(r'"flops":"(\d+)"', i.attributes):
                total += int(kernel[1])
        return total

    def _total(self, name: str) -> float:
        computation = self.computations[name]
        return sum(self._moved(i, computation) for i in computation.values())

    def _moved(self, i: Instruction, others: dict[str, Instruction]) -> float:
        if _FREE.fullmatch(i.op) or re.search("ConcatBitcast|AllocateBuffer", i.attributes):
            return 0
        if i.op == "while":
            return self._turns(i) * self._total(i.called("body"))
        if i.op == "conditional":  # The first branch is the one without sampling.
            return self._total(i.called("branch_computations"))
        if kernel := re.search(r'"bytes_accessed":"(\d+)"', i.attributes):
            return int(kernel[1])
        if i.op == "async-start":  # A slice, on its way to on-chip memory.
            return array_bytes(i.shape, on_chip_too=True)[1]
        written = sum(array_bytes(i.shape))
        if i.op == "copy-start":  # Its shape lists both ends.
            return written
        sizes = [sum(array_bytes(others[name].shape)) for name in i.operands if name in others]
        read = [min(size, self._part_read(i, index)) for index, size in enumerate(sizes)]
        if self._updates_in_place(i) and written in read:
            read.remove(written)
            return 2 * sum(read)
        return written + sum(read)

    def _part_read(self, i: Instruction, index: int) -> float:
        """Of an operand that is only sliced. Infinite where the whole is read."""
        if i.op in ("gather", "slice", "dynamic-slice") and index == 0:
            return sum(array_bytes(i.shape, on_chip_too=True))
        if i.op != "fusion":
            return math.inf
        inside = self.computations[i.called("calls")]
        inputs = {x.operands[0]: name for name, x in inside.items() if x.op == "parameter"}
        name = inputs[str(index)]
        users = [x for x in inside.values() if name in x.operands]
        return sum(self._part_read(x, x.operands.index(name)) for x in users)

    def _updates_in_place(self, i: Instruction) -> bool:
        if i.op == "fusion":
            return any(map(self._updates_in_place, self.computations[i.called("calls")].values()))
        return i.op in ("scatter", "dynamic-update-slice")

    def _turns(self, loop: Instruction) -> int:
        """A loop without a fixed count serves a sampling option, and is not entered."""
        condition = self.computations[loop.called("condition")].values()
        return max((int(i.operands[0]) for i in condition if i.op == "constant"), default=0)


def dims(shape: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", _ARRAY.findall(shape)[0][1])))


def _window_in_use(i: Instruction) -> int:
    """A window without padding sums over its size. One with padding only lines up batch axes."""
    window = re.search(r"window=\{size=([\dx]+)\}", i.attributes)
    return math.prod(map(int, window[1].split("x"))) if window else 1


def _bare(operands: str) -> str:
    return re.sub(r"/\*.*?\*/", "", operands)
