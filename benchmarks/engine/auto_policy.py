"""Shows how `--k auto` compares with each fixed `k`, plain decoding included.

    python -m benchmarks.engine.auto_policy [--batch-sizes 1 4 16 64] [--k 1 2 4] [--random-head]

The margins are near the noise, so rounds are many and short. Only steps with a full batch are
timed, unless `--drain` is given.
"""

import argparse
import statistics
from collections.abc import Sequence
from functools import partial

from benchmarks.common import Setup, as_requests, make_parser, time_full_batch, untimed_answers
from specformer_jax.bench.markdown import table
from specformer_jax.bench.runs import Run, total
from specformer_jax.bench.timing import repeat
from specformer_jax.drafters.formats.head import Head
from specformer_jax.engine.engine import Engine
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.params import Sampling


def drain(engine: Engine, requests: Sequence[Request]) -> Run:
    answers = [completion.token_ids for completion in engine.complete(requests)]
    return untimed_answers(engine.stats, answers)


def measure(setup: Setup, size: int, options: argparse.Namespace) -> dict[str, object]:
    prompts = [ids for ids in setup.prompts(1000) if len(ids) <= options.context]
    requests = as_requests(prompts[: size * options.batches], Sampling(options.tokens))
    engines = {k: setup.engine(k, size, endless=not options.drain) for k in (0, *options.k, "auto")}
    time_batch = drain if options.drain else time_full_batch
    runs: dict[object, list[Run]] = {k: [] for k in engines}
    for start in range(0, len(requests), size):
        batch = requests[start : start + size]
        for engine in engines.values():  # Compiles, and leaves the prompts in the cache.
            engine.core.warm_up(size)
            engine.generate([request.prompt for request in batch], Sampling(1))
        trials = {k: partial(time_batch, engine, batch) for k, engine in engines.items()}
        for k, rounds in repeat(trials, options.rounds).items():
            runs[k] += rounds

    def auto_over(k: object) -> str:
        speeds = ([run.stats.decode_tokens_per_second for run in runs[own]] for own in ("auto", k))
        ratios = [a / b for a, b in zip(*speeds, strict=True)]
        low, median, high = statistics.quantiles(ratios)
        return f"{median:.3f} ({low:.2f} to {high:.2f})"

    stats = total(runs["auto"])
    return {
        "Batch": size,
        "Rounds": len(runs["auto"]),
        "Plain, tokens/s": f"{total(runs[0]).decode_tokens_per_second:,.0f}",
        "auto: drafts a row": f"{stats.verified_drafts / stats.steps:.2f}",
        "tokens a step": f"{stats.tokens_per_step:.2f}",
        **{f"over k={k}": auto_over(k) for k in (0, *options.k)},
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--random-head", action="store_true", help="the same head, untrained")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--k", type=int, nargs="*", default=[1, 2, 4])
    parser.add_argument("--batches", type=int, default=4, help="each is run --rounds times")
    parser.add_argument("--context", type=int, default=200, help="longer prompts are left out")
    parser.add_argument("--tokens", type=int, default=32, help="the longest answer")
    parser.add_argument("--drain", action="store_true", help="time every answer to its end")
    options = parser.parse_args()

    setup = Setup(options)
    if options.random_head:
        setup.drafter = Head.random(setup.drafter.settings, setup.model)
    print("Medians of the rounds' ratios, with their quartiles.")
    for size in options.batch_sizes:
        print(table([measure(setup, size, options)]), flush=True)


if __name__ == "__main__":
    main()
