"""The kernels of one decode step, each with its traffic to main memory and its arithmetic.

XLA's `cost_analysis` cannot say. It counts a loop's body once however often it turns, the dearest
branch of a conditional, a whole table for each lookup in it, and on-chip memory with the rest.
So this goes through the compiled instructions.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from benchmarks.compilers.hlo import Array, Computation, Instruction, Program
from specformer_jax.drafters.layers.matching import BLOCK

# These only name memory, or finish a transfer that was counted when it started.
_FREE = re.compile(r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|.*-done")
_SLICES = "gather", "slice", "dynamic-slice"
# Where the update is among the operands. They write it in place.
_UPDATES = {"scatter": 2, "dynamic-update-slice": 1}
# One element of their result takes many of an operand.
_COMBINES = "reduce", "reduce-window", "dot", "convolution", "sort", "fusion"


class Kernel(NamedTuple):
    scope: str
    # To and from main memory.
    moved: float
    flops: float
    # Bytes of activations, taken to stay in the chip's cache on their way to the next kernel.
    cached: float = 0
    launches: float = 1


# For a custom call that we count ourselves: how many elements it reads of the operands that it
# does not read whole, by their place, and its arithmetic.
OwnCount = Callable[[Instruction, list[Array]], tuple[dict[int, float], float] | None]


@dataclass(frozen=True)
class Step:
    """Its sequences sample with a model's own top-k, and have no logits processors.

    Every chain has `k` drafts. The copies and remembered answers fail only at its last, so they
    and the drafter all work.
    """

    program: Program
    context: int
    k: int
    own_count: OwnCount = lambda *_: None
    # The largest activation that stays in a cache which the compiler does not manage, in bytes.
    most_cached: float = 0

    def kernels(self) -> list[Kernel]:
        loops = (i for i in self.program.computations["entry"].values() if i.op == "while")
        return max((list(self._kernels(loop.called("body"))) for loop in loops), key=moved_by)

    def _kernels(self, name: str) -> Iterator[Kernel]:
        computation = self.program.computations[name]
        for i in computation.values():
            if i.op == "while":
                turns = self._turns(i)
                inside = self._kernels(i.called("body")) if turns else ()
                yield from (each._replace(launches=turns * each.launches) for each in inside)
            elif i.op == "conditional":
                taken = filter(self._draws_from_a_shortlist, i.branches)
                yield from max((list(self._kernels(branch)) for branch in taken), key=moved_by)
            elif not (
                _FREE.fullmatch(i.op) or re.search("ConcatBitcast|AllocateBuffer", i.attributes)
            ):
                yield self._kernel(i, computation)

    def _draws_from_a_shortlist(self, branch: str) -> bool:
        return not any(
            "/vocabulary/" in i.scope for i in self.program.computations[branch].values()
        )

    def _turns(self, loop: Instruction) -> int:
        if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        blocks, function = -(-self.context // BLOCK), self.program.function_of(loop)
        turns = {
            "BatchSampler.__call__": 0,
            "Drafting.propose": 1,
            "Drafting._with_drafter": self.k,
            "Drafting._without_drafter": self.k,
            # A head searches only the text before its window.
            "longest_match": blocks - bool(re.search(r"\.(begin|draft)/", loop.scope)),
        }
        if function in turns:
            return turns[function]
        condition = self.program.computations[loop.called("condition")].values()
        constants = [i.operands[0] for i in condition if i.op == "constant"]
        if len(constants) == 1 and constants[0].isdigit():  # A TPU's compiler states no count.
            return int(constants[0])
        raise ValueError(f"How often does the loop of {function or loop.scope} turn? Add it here.")

    def _kernel(self, i: Instruction, computation: Computation) -> Kernel:
        flops = self._flops(i, computation)
        if stated := i.find(r'"bytes_accessed":"(\d+)"'):
            return Kernel(i.scope, int(stated), flops)
        if i.op == "async-start":  # A slice, on its way to on-chip memory.
            return Kernel(i.scope, i.results[1].size * i.results[1].itemsize, flops)
        if i.op == "copy-start":  # Its shape lists both ends.
            return Kernel(i.scope, sum(map(_bytes, i.results)), flops)

        inside, inputs = self._inside(i, computation)
        read = dict(enumerate(map(_elements_read(inside), inputs)))
        operands = [computation[name].results for name in i.operands]
        own = self.own_count(i, [x[0] for x in operands]) if i.op == "custom-call" else None
        in_part, flops = own or ({}, flops)
        written = _elements_written(inside, next(reversed(inside)))
        accesses = [(x, n, True) for x, n in zip(i.results, written, strict=True)]
        for place, name in enumerate(i.operands):
            is_new = _is_computed_in(computation, name) and place not in in_part
            accesses += [(x, (read | in_part)[place], is_new) for x in operands[place]]
        cached = sum(
            _bytes(x, n) for x, n, is_new in accesses if is_new and _bytes(x) <= self.most_cached
        )
        return Kernel(i.scope, sum(_bytes(x, n) for x, n, _ in accesses) - cached, flops, cached)

    def _inside(self, i: Instruction, computation: Computation) -> tuple[Computation, list[str]]:
        """The kernel's own instructions, and what its operands are called there."""
        if i.op != "fusion":
            inputs = {name: computation[name]._replace(operands=[]) for name in i.operands}
            return inputs | {"root": i}, i.operands
        inside = self.program.computations[i.called("calls")]
        places = {int(x.operands[0]): name for name, x in inside.items() if x.op == "parameter"}
        return inside, [places[place] for place in sorted(places)]

    def _flops(self, i: Instruction, computation: Computation) -> float:
        if i.op == "fusion":
            inside = self.program.computations[i.called("calls")]
            return sum(self._flops(each, inside) for each in inside.values())
        if i.op == "reduce":  # As a product with few rows is written.
            return 2 * computation[i.operands[0]].size
        if i.op == "dot":
            summed = re.findall(r"\d+", i.find(r"lhs_contracting_dims=\{([^}]*)"))
            dims = computation[i.operands[0]].results[0].dims
            return 2 * i.size * math.prod(dims[int(axis)] for axis in summed)
        if i.op == "convolution":  # As a TPU's compiler writes every product.
            labels = i.find(r"dim_labels=\w+_(\w+)->")
            depth = computation[i.operands[1]].results[0].dims[labels.index("i")]
            # A window with padding only lines up batch axes.
            window = re.findall(r"\d+", i.find(r"window=\{size=([\dx]+)\}"))
            return 2 * depth * i.size * math.prod(map(int, window))
        return int(i.find(r'"flops":"(\d+)"') or 0)


def moved_by(kernels: Iterable[Kernel]) -> float:
    return sum(kernel.moved * kernel.launches for kernel in kernels)


def flops_of(kernels: Iterable[Kernel]) -> float:
    return sum(kernel.flops * kernel.launches for kernel in kernels)


def _bytes(array: Array, elements: float = math.inf) -> float:
    return 0 if array.is_on_chip else min(elements, array.size) * array.itemsize


def _is_computed_in(computation: Computation, name: str) -> bool:
    """Not so the weights, nor whatever else comes in or out of a loop."""
    i = computation[name]
    if i.op in ("bitcast", "get-tuple-element"):
        return _is_computed_in(computation, i.operands[0])
    return i.op not in ("parameter", "constant", "tuple", "opt-barrier", "while", "conditional")


def _elements_read(kernel: Computation) -> Callable[[str], float]:
    """Of each value in a kernel. Of one that ends in a slice, only that much is computed."""
    users: dict[str, list[str]] = {name: [] for name in kernel}
    for name, i in kernel.items():
        for operand in users.keys() & i.operands:
            users[operand].append(name)

    def taken_by(user: str, name: str) -> float:
        i = kernel[user]
        if i.op in _UPDATES and name == i.operands[0]:
            return 0
        is_whole = i.op in _COMBINES or (i.op not in _SLICES and needed(user) == i.size)
        return math.inf if is_whole else needed(user)

    @cache
    def needed(name: str) -> float:
        taken = sum(taken_by(user, name) for user in users[name]) if users[name] else math.inf
        return min(taken, kernel[name].size)

    return needed


def _elements_written(kernel: Computation, name: str) -> list[float]:
    """Of each result."""
    i = kernel[name]
    if i.op in ("tuple", "bitcast"):
        return [count for operand in i.operands for count in _elements_written(kernel, operand)]
    if i.op in _UPDATES:
        return [kernel[i.operands[_UPDATES[i.op]]].size]
    return [array.size for array in i.results]
