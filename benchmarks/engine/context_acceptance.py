"""Shows tokens a step after a long unrelated text, against the same tasks after a short one.

    python -m benchmarks.engine.context_acceptance [--contexts 200 4000] [--limit 4] [--tokens 128]

A task counts only if neither of its answers loops. Nothing is timed: the spread is over the sets.
"""

import statistics

from benchmarks.common import Setup, make_parser
from benchmarks.engine import filler
from specformer_jax.bench.markdown import table
from specformer_jax.bench.metrics import loops
from specformer_jax.bench.timing import ratio
from specformer_jax.sampling.params import Sampling


def main() -> None:
    parser = make_parser(__doc__, rounds=None)
    parser.add_argument("--contexts", type=int, nargs=2, default=[200, 4000])
    parser.add_argument("--k", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--limit", type=int, default=4, help="tasks from each set")
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    parser.add_argument("--filler", help=filler.HELP)
    options = parser.parse_args()

    setup = Setup(options)
    tasks = [(name, task) for name, part in setup.sets.items() for task in part[: options.limit]]
    answers = []
    for context in options.contexts:
        text = filler.make_filler(setup.tokenizer, context, options.filler)
        prompts = [filler.after_filler(text, task) for _, task in tasks]
        engine = setup.engine(options.k, options.batch_size)
        answers.append(engine.generate(prompts, Sampling(options.tokens)))

    scores = {}
    for name in setup.sets:
        pairs = [
            pair
            for (own, _), *pair in zip(tasks, *answers, strict=True)
            if own == name and all(a.steps and not loops(a.token_ids) for a in pair)
        ]
        if pairs:
            scores[f"{name} ({len(pairs)})"] = [
                sum(len(a.token_ids) - 1 for a in side) / sum(a.steps for a in side)
                for side in zip(*pairs, strict=True)
            ]
    if not scores:
        raise SystemExit("Every task has an answer that loops. Give more tasks.")
    short, long = zip(*scores.values(), strict=True)
    scores["Mean"] = [statistics.mean(short), statistics.mean(long)]
    headings = ["Set (tasks)", *(f"After {context:,}" for context in options.contexts), "Ratio"]
    cells = ([name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.2f}"] for name, (a, b) in scores.items())
    print(table([dict(zip(headings, row, strict=True)) for row in cells]))
    print(f"\nOver the sets, the ratio is {ratio(long, short):.2f}.")


if __name__ == "__main__":
    main()
