"""Shows how a step's time and the speedup change with the context's length, at batch 1.

    python -m benchmarks.engine.context_speed [--contexts 200 2000 8000] [--prompts 3] [--tokens 48]

Each task follows enough unrelated text to bring the longest prompt to about that length.
"""

from functools import partial

from benchmarks.common import Setup, make_parser, parse_k, untimed_answers
from benchmarks.engine import filler
from specformer_jax.bench.markdown import table
from specformer_jax.bench.metrics import speeds
from specformer_jax.bench.prompts import mix
from specformer_jax.bench.runs import Run, total
from specformer_jax.bench.timing import Spread, interleave, ratio
from specformer_jax.engine.engine import Engine
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.params import Sampling


def decode(engine: Engine, requests: list[Request], task: int) -> Run:
    """The unrelated text stays cached between turns: only decoding is timed."""
    answers = [completion.token_ids for completion in engine.complete([requests[task]])]
    return untimed_answers(engine.stats, answers)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[200, 2000, 8000])
    parser.add_argument("--k", default="auto", type=parse_k)
    parser.add_argument("--prompts", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=48, help="the longest answer")
    parser.add_argument("--filler", help=filler.HELP)
    options = parser.parse_args()

    setup, trials = Setup(options), {}
    tasks = mix(setup.sets.values())[: options.prompts]
    longest = max(map(len, setup.prompts(len(tasks))))
    for context in options.contexts:
        text = filler.make_filler(setup.tokenizer, context - longest, options.filler)
        prompts = [filler.after_filler(text, task) for task in tasks]
        for name, k in (("Plain", 0), ("Drafting", options.k)):
            engine = setup.engine(k)
            requests = list(engine.requests(prompts, Sampling(options.tokens)))
            engine.core.warm_up(1)
            trials[context, name] = partial(decode, engine, requests)
            trials[context, name](0)
    runs = interleave(trials, range(len(tasks)), options.rounds)

    def step_ms(context: int, name: str) -> list[float]:
        return [1e3 * s.decode_seconds / s.steps for s in map(total, runs[context, name])]

    rows, first = [], options.contexts[0]
    for context in options.contexts:
        row = {"Context": context}
        for name in ("Plain", "Drafting"):
            row[f"{name} step, ms"] = f"{Spread.of(step_ms(context, name)).median:.1f}"
            row[f"{name} / at {first}"] = (
                f"{ratio(step_ms(context, name), step_ms(first, name)):.2f}"
            )
        drafting, plain = runs[context, "Drafting"], runs[context, "Plain"]
        row["Tokens a step"] = f"{total(drafting[0]).tokens_per_step:.2f}"
        rows.append({**row, "Speedup": f"{ratio(speeds(drafting), speeds(plain)):.2f}"})
    print(table(rows))


if __name__ == "__main__":
    main()
