"""Shows how close `--k auto` comes to the best fixed `k`, plain decoding included.

python -m benchmarks.engine.auto_policy [--random-head] [--batch-sizes 1 4 16 64] [--tokens 32]
"""

import argparse
import statistics
from functools import partial

from benchmarks.common import Setup, as_requests, make_parser
from specformer_jax.bench.candidate import Candidate
from specformer_jax.bench.markdown import table
from specformer_jax.bench.metrics import speeds
from specformer_jax.bench.timing import interleave, ratio
from specformer_jax.drafters.formats.head import Head
from specformer_jax.drafters.registry import parse_head_settings
from specformer_jax.engine.loading import Draft, depths_for
from specformer_jax.sampling.params import Sampling


def measure(setup: Setup, head: Draft, size: int, options: argparse.Namespace) -> dict[str, object]:
    prompts = setup.prompts(size * -(-options.prompts // size))
    requests = as_requests(prompts, Sampling(options.tokens))
    workloads = [[request] for request in requests] if size == 1 else [requests]
    depths = [*(options.k or depths_for(head, "auto")[1:]), "auto"]
    length = max(request.limit for request in requests)
    plain = Candidate(setup.model, setup.tokenizer, "none", [0], size, length)
    drafting = Candidate(setup.model, setup.tokenizer, head, depths, size, length)
    trials = {0: partial(plain.run, 0), **{k: partial(drafting.run, k) for k in depths}}
    # `auto` learns the step costs here, as it would in a machine's first run.
    interleave({k: trials[k] for k in (0, "auto")}, workloads, rounds=1)

    runs = interleave(trials, workloads, options.rounds)
    speed = {k: speeds(rounds) for k, rounds in runs.items()}
    median = {k: statistics.median(values) for k, values in speed.items()}
    best = max([0, *depths[:-1]], key=median.__getitem__)
    return {
        "Batch": size,
        **{f"k={k}, tokens/s": f"{value:,.0f}" for k, value in median.items()},
        "Best k": best,
        "auto / best": f"{ratio(speed['auto'], speed[best]):.2f}",
    }


def main() -> None:
    parser = make_parser(__doc__, rounds=2)
    parser.add_argument("--random-head", action="store_true", help="the same head, untrained")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--k", type=int, nargs="+", help="by default the depths that auto has")
    parser.add_argument("--prompts", type=int, default=8, help="rounded up to whole batches")
    parser.add_argument("--tokens", type=int, default=32, help="the longest answer")
    options = parser.parse_args()

    setup = Setup(options)
    head = setup.head
    if options.random_head:
        settings = head.settings if isinstance(head, Head) else parse_head_settings({}, "The head")
        head = Head.random(settings, setup.model)
        print(f"Drafting with a random {settings.kind} head instead.")
    print(table([measure(setup, head, size, options) for size in options.batch_sizes]))


if __name__ == "__main__":
    main()
