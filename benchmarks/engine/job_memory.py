"""Shows that the peak memory of `specformer decode` does not grow with the number of prompts.

    python -m benchmarks.engine.job_memory [--prompts 2000] [--rounds 1] [flags for decode]

A job of `--prompts` takes turns with one a tenth of its size. Every row is short, so that most of
the memory that could grow is the job's own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from specformer_jax.bench.markdown import table
from specformer_jax.bench.timing import Spread, ratio, repeat

WARM_UP_PROMPTS = 64


def peak_megabytes(count: int, flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        prompts, answers = Path(folder, "prompts.jsonl"), Path(folder, "answers.jsonl")
        records = (json.dumps({"prompt": f"What comes after {i}?"}) + "\n" for i in range(count))
        prompts.write_text("".join(records))
        command = [sys.executable, "-m", "specformer_jax", "decode", "--max-new-tokens", "3"]
        job = subprocess.Popen([*command, "--input", prompts, "--output", answers, *flags])
        _, status, usage = os.wait4(job.pid, 0)
        if status or len(answers.read_text().splitlines()) != count:
            sys.exit(f"The job of {count:,} prompts did not finish.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--prompts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=1)
    options, flags = parser.parse_known_args()

    peak_megabytes(WARM_UP_PROMPTS, flags)  # Or the first job alone would pay for compiling.
    counts = options.prompts // 10, options.prompts
    peaks = repeat({n: partial(peak_megabytes, n, flags) for n in counts}, options.rounds)
    print(table([{"Prompts": n, "Peak MB": f"{Spread.of(p):,.0f}"} for n, p in peaks.items()]))
    small, large = peaks.values()
    print(f"\nTen times the prompts peak at {ratio(large, small):.3f} times the memory.")


if __name__ == "__main__":
    main()
