"""Timings that can be compared on a noisy machine: taken in turns, and given with their spread."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

Name = TypeVar("Name")
Work = TypeVar("Work")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Self:
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])

    def __format__(self, spec: str) -> str:
        bounds = f" ({self.low:{spec}} to {self.high:{spec}})" if self.low != self.high else ""
        return f"{self.median:{spec}}{bounds}"


def ratio(over: Sequence[float], under: Sequence[float]) -> Spread:
    """Round by round, so that a slow spell of the machine cancels."""
    return Spread.of(a / b for a, b in zip(over, under, strict=True))


def interleave(
    trials: Mapping[Name, Callable[[Work], Result]],
    workloads: Sequence[Work],
    rounds: int,
    pause: float = 0.0,
) -> dict[Name, list[list[Result]]]:
    """Each trial's results, by round and then by workload.

    The trials take turns at each workload, and a different one goes first each time. `pause` is
    the seconds before each turn, in which another library's threads can stop spinning.
    """
    names = list(trials)
    results: dict[Name, list[list[Result]]] = {name: [[] for _ in range(rounds)] for name in names}
    gc.freeze()  # A sweep over JAX's many objects would land on one trial, by chance.
    try:
        for turn, workload in enumerate([*workloads] * rounds):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                time.sleep(pause)
                results[name][turn // len(workloads)].append(trials[name](workload))
    finally:
        gc.unfreeze()
    return results


def repeat(trials: Mapping[Name, Callable[[], Result]], rounds: int) -> dict[Name, list[Result]]:
    """`interleave`, for trials that do the same work each time. It gives one result a round."""
    results = interleave({name: lambda _, f=f: f() for name, f in trials.items()}, [None], rounds)
    return {name: [result for (result,) in own] for name, own in results.items()}
