"""Shows that a large prompt file streams in little memory, in time linear in its size.

    python -m benchmarks.engine.read_large_file [--megabytes 1000] [--rounds 3] [--array]

Each reading has a process of its own, and the sizes take turns so that noise hits them alike.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from specformer_jax.data.reader import read_prompts

MEMORY_LIMIT_MB = 300


class Reading(NamedTuple):
    records: int
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def write_conversations(path: Path, megabytes: float, as_array: bool) -> int:
    """Writes records in UltraChat's layout, of 0.3 to 6 kB, and returns how many."""
    count = 0
    with path.open("wb") as file:
        file.write(b"[" if as_array else b"")
        while file.tell() < megabytes * 1e6:
            question = {"role": "user", "content": f"What comes after {count}, and why? " * 4}
            answer = {"role": "assistant", "content": "Counting goes on. " * (count % 100)}
            record = {"prompt_id": f"{count:x}", "messages": [question, answer] * (1 + count % 3)}
            separator = ("," if as_array else "\n") if count else ""
            file.write((separator + json.dumps(record)).encode())
            count += 1
        file.write(b"]" if as_array else b"\n")
    return count


def read(path: Path) -> Reading:
    wall, cpu = time.perf_counter(), time.process_time()
    records = sum(1 for _ in read_prompts(path))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = peak if sys.platform == "darwin" else peak * 1024
    return Reading(records, time.perf_counter() - wall, time.process_time() - cpu, peak_bytes / 1e6)


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--array", action="store_true", help="one JSON array, not JSON Lines")
    options = parser.parse_args()

    sizes = [options.megabytes / 10, options.megabytes]
    readings: dict[float, list[Reading]] = {size: [] for size in sizes}
    with tempfile.TemporaryDirectory() as folder:
        paths = {size: Path(folder, f"{size}.json") for size in sizes}
        counts = {size: write_conversations(paths[size], size, options.array) for size in sizes}
        for size in sizes * options.rounds:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                readings[size].append(pool.apply(read, [paths[size]]))
            if readings[size][-1].records != counts[size]:
                sys.exit(f"Read {readings[size][-1].records} of {counts[size]} records.")

    print("| MB | Records | Wall seconds | CPU seconds | Peak MB |\n|---|---|---|---|---|")
    for size, runs in readings.items():
        wall = spread([run.wall_seconds for run in runs])
        cpu = spread([run.cpu_seconds for run in runs])
        peak = max(run.peak_megabytes for run in runs)
        print(f"| {size:,.0f} | {counts[size]:,} | {wall} | {cpu} | {peak:.0f} |")
    ratios = [b.cpu_seconds / a.cpu_seconds for a, b in zip(*readings.values(), strict=True)]
    print(f"\nTen times the bytes took {spread(ratios)} times the CPU time.")
    if peak > MEMORY_LIMIT_MB:
        sys.exit(f"The reader used over {MEMORY_LIMIT_MB} MB.")


if __name__ == "__main__":
    main()
