"""Shows that a large prompt file streams in little memory, in time linear in its size.

    python -m benchmarks.engine.read_large_file [--megabytes 1000] [--rounds 3] [--array]

Each reading has a process of its own, and the sizes take turns so that noise hits them alike.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from specformer_jax.bench.markdown import table
from specformer_jax.bench.timing import Spread, ratio, repeat
from specformer_jax.datasets.reader import read_prompts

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


def read_in_new_process(path: Path, records: int) -> Reading:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        reading = pool.apply(read, [path])
    if reading.records != records:
        sys.exit(f"Read {reading.records} of {records} records.")
    return reading


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--array", action="store_true", help="one JSON array, not JSON Lines")
    options = parser.parse_args()

    trials = {}
    with tempfile.TemporaryDirectory() as folder:
        for size in (options.megabytes / 10, options.megabytes):
            path = Path(folder, f"{size}.json")
            records = write_conversations(path, size, options.array)
            trials[size] = partial(read_in_new_process, path, records)
        readings = repeat(trials, options.rounds)

    rows = [
        {
            "MB": f"{size:,.0f}",
            "Records": f"{runs[0].records:,}",
            "Wall seconds": f"{Spread.of(run.wall_seconds for run in runs):.1f}",
            "CPU seconds": f"{Spread.of(run.cpu_seconds for run in runs):.1f}",
            "Peak MB": f"{max(run.peak_megabytes for run in runs):.0f}",
        }
        for size, runs in readings.items()
    ]
    print(table(rows))
    small, large = ([run.cpu_seconds for run in runs] for runs in readings.values())
    print(f"\nTen times the bytes took {ratio(large, small):.1f} times the CPU time.")
    if max(run.peak_megabytes for run in readings[options.megabytes]) > MEMORY_LIMIT_MB:
        sys.exit(f"The reader used over {MEMORY_LIMIT_MB} MB.")


if __name__ == "__main__":
    main()
