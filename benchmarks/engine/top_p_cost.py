"""Shows what a step with top-p sampling costs, in greedy steps.

python -m benchmarks.engine.top_p_cost [--batch-sizes 1 16] [--k 0 4]
"""

import argparse
import itertools

from benchmarks.common import Setup, as_requests, make_parser, time_full_batch
from specformer_jax.bench.markdown import table
from specformer_jax.bench.timing import Spread, ratio, repeat
from specformer_jax.sampling.params import Sampling


def measure(setup: Setup, size: int, k: int, options: argparse.Namespace) -> dict[str, object]:
    engine, prompts = setup.engine(k, size, endless=True), setup.prompts(size)

    def step_milliseconds(sampling: Sampling) -> float:
        stats = time_full_batch(engine, as_requests(prompts, sampling)).stats
        return 1e3 * stats.decode_seconds * size / stats.steps

    sampled = Sampling(options.tokens, options.temperature, top_p=options.top_p)
    trials = {
        "Greedy, ms": lambda: step_milliseconds(Sampling(options.tokens)),
        "Top-p, ms": lambda: step_milliseconds(sampled),
    }
    step_milliseconds(sampled)
    times = repeat(trials, options.rounds)
    return {
        "Batch": size,
        "k": k,
        **{name: f"{Spread.of(values):.2f}" for name, values in times.items()},
        "Top-p / greedy": f"{ratio(times['Top-p, ms'], times['Greedy, ms']):.3f}",
    }


def main() -> None:
    parser = make_parser(__doc__, rounds=9)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--k", type=int, nargs="+", default=[0, 4])
    parser.add_argument("--tokens", type=int, default=48, help="tokens a row and turn")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--top-p", type=float, default=0.9)
    options = parser.parse_args()

    setup, grid = Setup(options), itertools.product(options.batch_sizes, options.k)
    print(table([measure(setup, size, k, options) for size, k in grid]))


if __name__ == "__main__":
    main()
