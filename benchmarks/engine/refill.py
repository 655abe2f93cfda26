"""Shows what refilling finished rows gains over full-width batches, in plain decoding.

    python -m benchmarks.engine.refill [--prompts 64] [--batch-size 16] [--tokens 16 256]

Answers have set lengths. Without refill, every row is computed until its batch's longest ends.
Throughput counts the wanted tokens over the whole time, prompts included.
"""

import random
from collections.abc import Sequence

from benchmarks.common import Setup, make_parser
from specformer_jax.bench.markdown import table
from specformer_jax.bench.runs import time_run
from specformer_jax.bench.timing import Spread, ratio, repeat
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.params import Sampling


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--tokens", type=int, nargs=2, default=[16, 256], help="fewest and most")
    options = parser.parse_args()

    setup, size, rng = Setup(options), options.batch_size, random.Random(0)
    engine, prompts = setup.engine(0, size, endless=True), setup.prompts(options.prompts)
    lengths, every = [rng.randint(*options.tokens) for _ in prompts], range(len(prompts))

    def seconds(rows: Sequence[int], caps: Sequence[int]) -> float:
        pairs = zip(rows, caps, strict=True)
        return time_run(engine, [Request(i, i, prompts[i], Sampling(n)) for i, n in pairs]).seconds

    def full_width() -> float:
        batches = (every[start : start + size] for start in every[::size])
        return sum(seconds(b, [max(lengths[i] for i in b)] * len(b)) for b in batches)

    engine.core.warm_up(size)
    trials = {"refill": lambda: seconds(every, lengths), "full width": full_width}
    times = repeat(trials, options.rounds)
    speeds = {name: [sum(lengths) / time for time in rounds] for name, rounds in times.items()}
    print(table([{"Batches": n, "Tokens/s": f"{Spread.of(s):,.0f}"} for n, s in speeds.items()]))
    print(f"\nRefill gives {ratio(*speeds.values()):.2f} times the throughput.")


if __name__ == "__main__":
    main()
