"""Shows the time from the shell to the first token, with caches warm, beside starting JAX.

python -m benchmarks.engine.first_token [--rounds 5] [flags for decode]
"""

import argparse
import subprocess
import sys
import time
from functools import partial

from specformer_jax.bench.markdown import table
from specformer_jax.bench.timing import Spread, interleave, ratio

DECODE = ["-m", "specformer_jax", "decode", "--prompt", "Why is the sky blue?"]
START_JAX = ["-c", "import jax; print(jax.devices(), flush=True)"]


def seconds_to_output(arguments: list[str], _: None) -> float:
    began = time.perf_counter()
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        errors = process.communicate()[1]
    if process.returncode:
        sys.exit(errors.decode())
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=5)
    options, flags = parser.parse_known_args()

    commands = {"decode": [*DECODE, "--max-new-tokens", "16", *flags], "start JAX": START_JAX}
    trials = {name: partial(seconds_to_output, command) for name, command in commands.items()}
    trials["decode"](None)
    runs = interleave(trials, [None], options.rounds)
    times = {name: [seconds for (seconds,) in rounds] for name, rounds in runs.items()}
    print(table([{"Command": n, "Seconds": f"{Spread.of(t):.2f}"} for n, t in times.items()]))
    print(f"\nThe first token takes {ratio(*times.values()):.2f} times as long as starting JAX.")


if __name__ == "__main__":
    main()
