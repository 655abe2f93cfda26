"""Shows what the default gains at each batch size, over plain decoding and over a fixed `k`.

    python -m benchmarks.engine.auto_policy [--batch-sizes 1 4 16 64] [--k 2 4] [--output FOLDER]

Only steps with a full batch are timed, and the tokens are checked against plain decoding's. The
output folder collects the runs of several models, and gets a plot of them all.
"""

import argparse
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.common import Setup, as_requests, make_parser, time_full_batch
from specformer_jax.bench.limits import Limits, measure_limits, roofline_speedup
from specformer_jax.bench.markdown import table
from specformer_jax.bench.plots import Point, plot_speedup
from specformer_jax.bench.runs import Run, total
from specformer_jax.bench.timing import Spread, ratio, repeat
from specformer_jax.files.storage import write_atomically
from specformer_jax.sampling.params import Sampling


def take_turns(setup: Setup, size: int, options: argparse.Namespace) -> dict[object, list[Run]]:
    prompts = [ids for ids in setup.prompts(1000) if len(ids) <= options.context]
    batches = -(-options.prompts // size)
    requests = as_requests(prompts[: size * batches], Sampling(options.tokens))
    engines = {k: setup.engine(k, size, endless=True) for k in (0, *options.k, "auto")}
    runs: dict[object, list[Run]] = {k: [] for k in engines}
    for number in range(batches):
        batch = requests[number * size : (number + 1) * size]
        for engine in engines.values():  # Compiles, and leaves the prompts in the cache.
            engine.core.warm_up(size)
            if batches < options.turns:
                engine.generate([request.prompt for request in batch], Sampling(1))
        order = list(engines)[:: -1 if number % 2 else 1]
        trials = {k: partial(time_full_batch, engines[k], batch) for k in order}
        for k, rounds in repeat(trials, -(-options.turns // batches)).items():
            runs[k] += rounds
    for engine in engines.values():
        engine.core.release()
    return runs


def speedup(runs: list[Run], others: list[Run]) -> Spread:
    """Over all tokens, with the lowest and highest turn."""
    turns = ratio(*([run.stats.decode_tokens_per_second for run in own] for own in (runs, others)))
    ours, theirs = (total(own).decode_tokens_per_second for own in (runs, others))
    return Spread(ours / theirs, turns.low, turns.high)


def have_equal_tokens(runs: list[Run], others: list[Run]) -> bool:
    """As far as both have come when the first of their batch ends."""
    answers = ([answer.tokens for run in own for answer in run.answers] for own in (runs, others))
    return all(a[: len(b)] == b[: len(a)] for a, b in zip(*answers, strict=True))


def measure(
    setup: Setup, limits: Limits, size: int, options: argparse.Namespace
) -> tuple[dict[str, object], Point]:
    runs = take_turns(setup, size, options)
    auto, stats = runs["auto"], total(runs["auto"])
    drafts = stats.verified_drafts / stats.steps
    row = {
        "Batch": size,
        "Plain, tokens/s": f"{total(runs[0]).decode_tokens_per_second:,.0f}",
        "Drafts a step": f"{drafts:.2f}",
        "Acceptance length": f"{stats.tokens_per_step:.2f}",
        **{f"Over k={k}": f"{speedup(auto, runs[k]):.3f}" for k in (0, *options.k)},
        "Equal": have_equal_tokens(auto, runs[0]),
    }
    roofline = roofline_speedup(limits, setup.model, size, drafts, stats.tokens_per_step)
    return row, Point(size, speedup(auto, runs[0]), roofline)


def draw(folder: Path) -> None:
    series: dict[str, list[Point]] = {}
    for file in sorted(folder.glob("*.json")):
        model, size, spread, roofline = json.loads(file.read_text())
        series.setdefault(model, []).append(Point(size, Spread(**spread), roofline))
    write_atomically(folder / "speedup.png", plot_speedup("The default, with full batches", series))


def main() -> None:
    parser = make_parser(__doc__, rounds=None)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--k", type=int, nargs="*", default=[], help="fixed ones to compare with")
    parser.add_argument("--prompts", type=int, default=40, help="rounded up to whole batches")
    parser.add_argument("--turns", type=int, default=16, help="fewer batches are repeated")
    parser.add_argument("--context", type=int, default=200, help="longer prompts are left out")
    parser.add_argument("--tokens", type=int, default=48, help="of each answer")
    parser.add_argument("--output", type=Path, default=Path("runs/auto-policy"))
    options = parser.parse_args()

    setup = Setup(options)
    limits, name = measure_limits(setup.model), Path(setup.model.name).name
    print(f"The device reaches {limits}.")
    for size in options.batch_sizes:
        row, point = measure(setup, limits, size, options)
        print(table([row]), flush=True)
        record = json.dumps([name, *point], default=asdict)
        write_atomically(options.output / f"{name}-{size}.json", record.encode())
    draw(options.output)


if __name__ == "__main__":
    main()
