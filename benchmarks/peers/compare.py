"""Our engine beside llama.cpp and transformers, in turns, on the same token ids and cores.

    make peers     # once: builds llama.cpp for this processor
    python -m benchmarks.peers.compare [step] [batch] [prompt] [answers] [--rows REGEX]

step      one step at batch 1 and a short context: plain, and with 4 drafts
batch     plain decoding with full batches, at a short context
prompt    prompt processing, one prompt at a time
answers   whole answers at batch 1, plainly and with every kind of drafts

If --model is a GGUF file, llama.cpp runs the same file. Any other model it runs in BF16 and F16.
It has a row with flash attention on (fa=1) and one with it off: compare with the faster.
--draft-model drafts for both engines. With --k, answers also gives the tokens a step of lookup.
"""

import argparse
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks.common import Setup, as_requests, as_sequences, make_parser, time_full_batch
from benchmarks.peers import llama_cpp_peer
from benchmarks.peers.gguf_file import gguf_file, kinds_for
from specformer_jax.bench.limits import measure_limits
from specformer_jax.bench.markdown import table
from specformer_jax.bench.metrics import Rounds, answers_of
from specformer_jax.bench.runs import Run, time_run, total
from specformer_jax.bench.timing import Spread, interleave, ratio
from specformer_jax.engine.stats import Stats
from specformer_jax.files.storage import write_atomically
from specformer_jax.models.loader import ModelSource
from specformer_jax.models.memory import matrix_itemsize, matrix_weights, mean_itemsize
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.params import Sampling
from specformer_jax.training.evaluation.acceptance import replay_lookup

Work = Sequence[Request]
Trial = Callable[[Work], Run]
# Rows are made only if they are chosen, since each takes memory and time.
Rows = dict[str, Callable[[], Trial]]

PLAIN = "ours plain"
SPEEDS: dict[str, Callable[[Stats], float]] = {
    "Steps/s": lambda stats: stats.steps / stats.decode_seconds,
    "Tokens/s": lambda stats: stats.decode_tokens_per_second,
    "Prompt tokens/s": lambda stats: stats.prompt_tokens / stats.prompt_seconds,
}


@dataclasses.dataclass(frozen=True)
class Contest:
    title: str
    unit: str
    runs: Mapping[str, Rounds]

    @property
    def ours(self) -> list[str]:
        return [name for name in self.runs if name.startswith("ours")]

    def speeds(self, name: str) -> list[float]:
        """Round by round."""
        return [SPEEDS[self.unit](total(runs)) for runs in self.runs[name]]

    def speedup(self, own: str, other: str) -> Spread:
        """One round has no spread of its own, so it gets that of its prompts."""
        spread = ratio(self.speeds(own), self.speeds(other))
        if len(self.runs[own]) > 1:
            return spread
        prompts = ([SPEEDS[self.unit](run.stats) for run in self.runs[n][0]] for n in (own, other))
        # An answer that ends at its first token has no speed.
        ratios = Spread.of(a / b for a, b in zip(*prompts, strict=True) if a and b)
        return dataclasses.replace(ratios, median=spread.median)


def step(setup: Setup, options: argparse.Namespace) -> Iterator[Contest]:
    workloads = [[request] for request in short_requests(setup, options, options.prompts, 24)]
    rows = full_batch_rows(setup, workloads)
    rows["ours k=4"] = lambda: partial(time_full_batch, setup.engine(4, endless=True))
    title = f"One step, context about {options.context}"
    yield Contest(title, "Steps/s", take_turns(rows, workloads, options))


def batch(setup: Setup, options: argparse.Namespace) -> Iterator[Contest]:
    for size in options.batch_sizes:
        workloads = [short_requests(setup, options, size, options.batch_tokens)]
        rows = full_batch_rows(setup, workloads)
        title = f"Plain decoding, batch {size}, context about {options.context}"
        yield Contest(title, "Tokens/s", take_turns(rows, workloads, options))


def prompt(setup: Setup, options: argparse.Namespace) -> Iterator[Contest]:
    workloads = [[r] for r in as_requests(setup.prompts(options.prompts), Sampling(1))]
    rows = single_rows(setup, options, workloads, depths=[0])
    yield Contest("Prompt processing", "Prompt tokens/s", take_turns(rows, workloads, options))


def answers(setup: Setup, options: argparse.Namespace) -> Iterator[Contest]:
    prompts = setup.prompts(options.prompts)
    workloads = [[r] for r in as_requests(prompts, Sampling(options.tokens))]
    rows = single_rows(setup, options, workloads, depths=[0, *options.peer_drafts])
    runs = take_turns(rows, workloads, options)
    yield Contest(f"Answers of up to {options.tokens} tokens, batch 1", "Tokens/s", runs)
    if options.k:
        plain = (answer.tokens for answer in answers_of(runs[PLAIN][0]))
        lookup = replay_lookup(as_sequences(zip(prompts, plain, strict=True)), options.k)
        print(f"\nOn these answers, lookup has {lookup.tokens_per_step:.2f} tokens a step.")


def short_requests(setup: Setup, options: argparse.Namespace, count: int, tokens: int) -> Work:
    """Prompts cut or repeated so that the context is as asked when half the answer is written."""
    length = max(options.context - tokens // 2, 1)
    return as_requests([(ids * length)[-length:] for ids in setup.prompts(count)], Sampling(tokens))


def longest(workloads: Sequence[Work]) -> int:
    return max(request.limit for work in workloads for request in work)


def llama_settings(model: ModelSource) -> Iterator[tuple[str, str, bool]]:
    for kind, flash in itertools.product(kinds_for(model), (False, True)):
        yield f"llama.cpp {kind} fa={flash:d}", kind, flash


def full_batch_rows(setup: Setup, workloads: Sequence[Work]) -> Rows:
    size = len(workloads[0])

    def llama(kind: str, flash: bool) -> Trial:
        path = gguf_file(setup.model, kind)
        context = llama_cpp_peer.Context(path, size, longest(workloads), flash)
        return partial(llama_cpp_peer.decode_full_batch, context)

    return {
        PLAIN: lambda: partial(time_full_batch, setup.engine(0, size, endless=True)),
        **{name: partial(llama, kind, fa) for name, kind, fa in llama_settings(setup.model)},
    }


def single_rows(
    setup: Setup, options: argparse.Namespace, workloads: Sequence[Work], depths: Sequence[int]
) -> Rows:
    # A long system prompt is read only once where it is not what is timed.
    keeps = workloads[0][0].sampling.max_new_tokens > 1

    def ours(k: int | str) -> Trial:
        engine = setup.engine(k)
        engine.core.warm_up(1)
        return partial(time_run, engine, keeps_prefixes=keeps)

    def llama(kind: str, flash: bool, k: int, draft_model: str | None = None) -> Trial:
        new = partial(
            llama_cpp_peer.Context, rows=1, length=longest(workloads), flash_attention=flash
        )
        # A drafter's rounding changes no answer, so it may as well be quantised.
        drafter = new(gguf_file(ModelSource.open(draft_model), "Q8_0")) if draft_model else None
        context, ends = new(gguf_file(setup.model, kind)), setup.model.config.end_tokens
        return partial(
            llama_cpp_peer.decode_one,
            context,
            end_tokens=ends,
            k=k,
            drafter=drafter,
            keeps_prefixes=keeps,
        )

    def transformers(k: int) -> Trial:
        from benchmarks.peers import transformers_peer

        return partial(transformers_peer.decode_one, setup.model.folder, k=k)

    drafting = f"ours k={options.k}" if options.k else "ours default"
    rows: Rows = {PLAIN: partial(ours, 0), drafting: partial(ours, options.k or "auto")}
    for name, kind, flash in llama_settings(setup.model):
        rows[name] = partial(llama, kind, flash, 0)
        for k in depths[1:]:
            rows[f"{name} n-gram k={k}"] = partial(llama, kind, flash, k)
            if drafter := options.peer_draft_model or options.draft_model:
                rows[f"{name} drafter k={k}"] = partial(llama, kind, flash, k, drafter)
    for k in () if Path(setup.model.name).is_file() else depths:  # It has no GGUF kernels.
        rows[f"transformers lookup k={k}" if k else "transformers"] = partial(transformers, k)
    return rows


def take_turns(
    rows: Rows, workloads: Sequence[Work], options: argparse.Namespace
) -> Mapping[str, Rounds]:
    """Our plain decoding always takes part: it is what the others' tokens are checked against."""
    chosen = [name for name in rows if name == PLAIN or re.search(options.rows, name)]
    trials = {name: rows[name]() for name in sorted(chosen, key=lambda n: "ours" not in n)}
    for trial in trials.values():
        trial(workloads[0])
    return interleave(trials, workloads, options.rounds, options.pause)


def summarise(contest: Contest) -> list[dict]:
    return [
        {
            "name": name,
            "speed": Spread.of(contest.speeds(name)),
            "speed_by_round": contest.speeds(name),
            "ratios": {own: contest.speedup(own, name) for own in contest.ours if own != name},
            "tokens_per_step": total(rounds[0]).tokens_per_step,
            "same_tokens": agreement(contest.runs[PLAIN][0], rounds[0]),
        }
        for name, rounds in contest.runs.items()
    ]


def agreement(ours: Sequence[Run], theirs: Sequence[Run]) -> float:
    """The share of tokens that come before their answer's first difference from ours."""
    same = compared = 0
    for a, b in zip(answers_of(ours), answers_of(theirs), strict=True):
        equal = [x == y for x, y in zip(a.tokens, b.tokens, strict=False)]
        same, compared = (
            same + [*equal, False].index(False),
            compared + max(len(a.tokens), len(b.tokens)),
        )
    return same / compared


def show(contest: Contest, results: Sequence[dict]) -> None:
    lines = [
        {
            "Row": row["name"],
            contest.unit: f"{row['speed']:,.1f}",
            **{
                f"{own} / row": f"{row['ratios'][own]:.2f}" if own in row["ratios"] else ""
                for own in contest.ours
            },
            "Tokens a step": f"{row['tokens_per_step']:.2f}" if row["tokens_per_step"] else "",
            "Same tokens": f"{row['same_tokens']:.0%}",
        }
        for row in results
    ]
    print(f"\n## {contest.title}\n\n{table(lines)}", flush=True)


def main() -> None:
    sections = {section.__name__: section for section in (step, batch, prompt, answers)}
    parser = make_parser(__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections))
    parser.add_argument("--rows", default="", help="only rows whose names match this pattern")
    parser.add_argument("--prompts", type=int, default=5, help="prompts a round at batch 1")
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    parser.add_argument("--context", type=int, default=100, help="in step and batch")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--batch-tokens", type=int, default=32, help="tokens a row in batch")
    parser.add_argument("--k", type=int, help="ours in answers, in place of auto")
    parser.add_argument("--peer-drafts", type=int, nargs="+", default=[3, 7], help="the peers' k")
    parser.add_argument("--peer-draft-model", help="for llama.cpp alone")
    parser.add_argument("--pause", type=float, default=0.1, help="seconds between turns")
    parser.add_argument("--output", type=Path, default=Path("runs/peers.json"))
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"{unknown.pop()} is not one of {', '.join(sections)}")

    setup = Setup(options)
    limits = measure_limits(setup.model)
    print(f"The device reaches {limits}.")
    config = setup.model.config
    itemsize = mean_itemsize(config, matrix_itemsize(config, setup.model.compute))
    contests: dict[str, object] = {}
    report = {
        "format_version": 1,
        "setup": setup.description,
        "llama_cpp": llama_cpp_peer.describe_build(),
        "options": {**vars(options), "output": str(options.output)},
        "limits": limits,
        "drafter": setup.drafter.settings.kind if setup.drafter else None,
        "bytes_a_token": matrix_weights(config, 1) * itemsize,
        "contests": contests,
    }
    for name in options.sections:
        for contest in sections[name](setup, options):
            results = summarise(contest)
            show(contest, results)
            contests[contest.title] = {"unit": contest.unit, "rows": results}
            text = json.dumps(report, indent=2, default=dataclasses.asdict)
            write_atomically(options.output, text.encode())


if __name__ == "__main__":
    main()
