"""Checks answers to varied schemas, and times them at batch 1 against constrained plain decoding.

    python -m benchmarks.engine.structured [--topics tides bread ...]

Each topic is a round of 20 schemas. Every third round is sampled.
"""

import json
import sys
from functools import partial

import jsonschema

from benchmarks.common import Setup, make_parser
from benchmarks.schemas import TASKS, Schema, structured_tasks
from specformer_jax import Completion, Engine, Sampling
from specformer_jax.bench.markdown import table
from specformer_jax.bench.timing import Spread, interleave, ratio
from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.stats import Stats

TOPICS = "tides bread chess inflation bees railways sleep maps glass rivers"
Run = list[tuple[Completion, Stats]]


def is_valid(text: str, schema: Schema) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        print(f"Invalid: {text}")
        return False
    return True


def speeds(run: Run) -> list[float]:
    """Tokens a second, round by round."""
    stats = [own for _, own in run]
    rounds = (stats[start : start + len(TASKS)] for start in range(0, len(run), len(TASKS)))
    return [sum(s.tokens for s in some) / sum(s.decode_seconds for s in some) for some in rounds]


def summary(name: str, run: Run, plain: Run) -> dict[str, object]:
    tokens, steps = (sum(getattr(own, count) for _, own in run) for count in ("tokens", "steps"))
    seconds = sum(own.decode_seconds + own.prompt_seconds for _, own in run)
    return {
        "Drafts": name,
        "Tokens a step": f"{tokens / steps:.2f}",
        "Tokens/s": f"{Spread.of(speeds(run)):.1f}",
        "Speedup": f"{ratio(speeds(run), speeds(plain)):.2f}",
        "Seconds, with the prompts": f"{seconds:.1f}",
    }


def main() -> None:
    parser = make_parser(__doc__, rounds=None)
    parser.add_argument("--topics", nargs="+", default=TOPICS.split())
    parser.add_argument("--tokens", type=int, default=64, help="the longest answer")
    options = parser.parse_args()
    setup, tasks = Setup(options), structured_tasks(options.topics)

    def answer(engine: Engine, index: int) -> tuple[Completion, Stats]:
        (prompt, schema), temperature = tasks[index], 0.7 * (index // len(TASKS) % 3 == 2)
        sampling = Sampling(options.tokens, temperature, seed=index, json_schema=schema)
        return engine.generate([prompt], sampling)[0], engine.stats

    trials = {"plain": partial(answer, Engine(setup.model, setup.tokenizer, EngineConfig(k=0)))}
    trials["default"] = partial(answer, setup.engine("auto"))
    for trial in trials.values():
        trial(0)
    runs = {name: rounds[0] for name, rounds in interleave(trials, range(len(tasks)), 1).items()}

    print(table([summary(name, run, runs["plain"]) for name, run in runs.items()]))
    plain, drafted = ([completion for completion, _ in run] for run in runs.values())
    equal = sum(a.token_ids == b.token_ids for a, b in zip(plain, drafted, strict=True))
    ended = [
        (a.text, t[1]) for a, t in zip(drafted, tasks, strict=True) if a.finish_reason == "stop"
    ]
    valid = sum(is_valid(*pair) for pair in ended)
    print(f"{equal} of {len(tasks)} are equal. {len(ended)} ended by themselves, {valid} valid.")
    sys.exit(equal < len(tasks) or valid < len(ended))


if __name__ == "__main__":
    main()
