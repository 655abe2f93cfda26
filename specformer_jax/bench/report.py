"""A sweep's results as JSON, Markdown and plots."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from specformer_jax.bench.markdown import escape, table
from specformer_jax.bench.metrics import Gain, Result, Timing
from specformer_jax.bench.plots import Point, plot_acceptance, plot_speedup

FORMAT_VERSION = 1
JSON, MARKDOWN = "bench.json", "bench.md"
SPEEDUP_PLOT, ACCEPTANCE_PLOT = "speedup.png", "acceptance.png"
FILES = (JSON, MARKDOWN, SPEEDUP_PLOT, ACCEPTANCE_PLOT)

# The rows of a table, for each heading.
Sections = Mapping[str, Sequence[Mapping[str, object]]]


@dataclasses.dataclass(frozen=True)
class SweepReport:
    """`setup` says what was measured, on what, and how."""

    title: str
    setup: Mapping[str, object]
    results: Sequence[Result]

    @property
    def faults(self) -> list[str]:
        """The differences from plain decoding that rounding does not explain."""
        return [
            f"{result.name}, batch {result.batch_size}, prompt {prompt}, token {found.position}"
            for result in self.results
            for prompt, found in (result.timing.differences.items() if result.timing else ())
            if not found.within_rounding
        ]

    def files(self) -> dict[str, bytes]:
        files = {JSON: as_json(self.setup, self.results), MARKDOWN: self.markdown().encode()}
        points: dict[str, list[Point]] = defaultdict(list)
        for result in self.results:
            if result.k and (timing := result.timing):
                point = Point(result.batch_size, timing.speedup, timing.modelled_roofline_speedup)
                points[result.name].append(point)
        if points:
            files[SPEEDUP_PLOT] = plot_speedup(self.title, points)
        shares = {result.name: result.acceptance_by_position for result in self._steady}
        return {**files, ACCEPTANCE_PLOT: plot_acceptance(self.title, shares)}

    def markdown(self) -> str:
        timed = [(result, result.timing) for result in self.results if result.timing]
        sections: Sections = {
            "Speed": [_speed(*pair) for pair in timed],
            "Waits, memory and losslessness": [_waits(*pair) for pair in timed],
            "Tokens a step, by set": self._by_set(_tokens_per_step),
            "Speedup at batch 1, by set": self._by_set(_speedup),
            "Acceptance by position": [_acceptance(result) for result in self._steady],
        }
        return as_markdown(self.title, self.setup, sections) + _verdicts(timed)

    @property
    def _drafting(self) -> list[Result]:
        """At the narrowest batch. At a fixed `k`, what is accepted is the same at any other."""
        narrowest = min(result.batch_size for result in self.results)
        return [r for r in self.results if r.k and r.batch_size == narrowest]

    @property
    def _steady(self) -> list[Result]:
        """`auto` offers its deeper drafts too seldom to tell how they fare."""
        return [result for result in self._drafting if result.k != "auto"] or self._drafting

    def _by_set(self, cell: Callable[[Gain], str]) -> list[dict[str, str]]:
        rows = []
        for result in self._drafting:
            sets = {f"{name} ": gain for name, gain in result.sets.items()}  # Not one of our keys.
            columns = {"Mean": result.mean_of_sets, **sets}
            for part in ("all", "without_loops") if cell(result.mean_of_sets.all) else ():
                gains = {name: getattr(both, part) for name, both in columns.items()}
                answers = f"{part.replace('_', ' ')} ({gains['Mean'].answers})"
                cells = {name: cell(gain) for name, gain in gains.items()}
                rows.append({"Head": result.name, "Answers": answers, **cells})
        return rows


def as_json(setup: Mapping[str, object], results: Sequence[object]) -> bytes:
    values = {"format_version": FORMAT_VERSION, **setup, "results": results}
    text = json.dumps(values, default=dataclasses.asdict)
    # JSON has no infinity, which is the margin between answers of two lengths.
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2).encode()


def as_markdown(title: str, setup: Mapping[str, object], sections: Sections) -> str:
    facts = (f"- {key.replace('_', ' ')}: {escape(_words(value))}" for key, value in setup.items())
    tables = (f"## {heading}\n\n{table(rows)}" for heading, rows in sections.items() if rows)
    note = "A figure with brackets is the median of the rounds, with their lowest and highest."
    return "\n\n".join([f"# {escape(title)}", "\n".join(facts), note, *tables]) + "\n"


def _verdicts(timed: Sequence[tuple[Result, Timing]]) -> str:
    lines = []
    for size in sorted({result.batch_size for result, _ in timed if result.k}):
        drafting = (pair for pair in timed if pair[0].k and pair[0].batch_size == size)
        best, timing = max(drafting, key=lambda pair: pair[1].speedup.median)
        name, speedup = escape(best.name), timing.speedup
        if speedup.median <= 1:
            verdict = "plain decoding is fastest, which `--head none` selects."
        else:
            verdict = f"{name} is fastest, at {speedup.median:.2f}x plain decoding."
            if speedup.low == speedup.high:
                verdict += " One round cannot tell that from noise."
            elif speedup.low < 1:
                verdict += " It lost a round, so the gain may be noise."
            if (overall := timing.end_to_end_speedup.median) < 1:
                verdict += f" With the prompts' time counted it is slower, at {overall:.2f}x."
        lines.append(f"- At batch {size}, {verdict}\n")
    return "".join(["\n## Verdict\n\n", *lines]) if lines else ""


def _words(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {each}" for key, each in value.items())
    return str(value)


def _speed(result: Result, timing: Timing) -> dict[str, object]:
    row = {"Head": result.name, "Batch": result.batch_size}
    row["Tokens/s"] = f"{timing.tokens_per_second:,.1f}"
    if result.k:
        row["Speedup"] = f"{timing.speedup:.2f}"
        row["Tokens a step (kappa)"] = f"{result.kappa:.2f}"
        row["Theta"] = f"{timing.theta:.2f}"
        row["Mean k"] = f"{result.mean_k:.1f}"
        row["Roofline (modelled)"] = f"{timing.modelled_roofline_speedup:.2f}"
    return row


def _waits(result: Result, timing: Timing) -> dict[str, object]:
    near = sum(difference.within_rounding for difference in timing.differences.values())
    counts = {"BEYOND rounding": len(timing.differences) - near, "within rounding": near}
    return {
        "Head": result.name,
        "Batch": result.batch_size,
        "First token, s": f"{timing.first_token_seconds.median:.3f}",
        "Answer, s": f"{timing.answer_seconds.median:.2f}",
        "End to end, s": f"{timing.end_to_end_seconds:.1f}",
        "End-to-end speedup": f"{timing.end_to_end_speedup:.2f}" if result.k else "",
        "Peak GB": f"{timing.peak_bytes / 1e9:.2f}",
        "Tokens": ", ".join(f"{n} differ {how}" for how, n in counts.items() if n) or "equal",
    }


def _tokens_per_step(gain: Gain) -> str:
    return f"{gain.tokens_per_step:.2f}" if gain.tokens_per_step else ""


def _speedup(gain: Gain) -> str:
    return f"{gain.speedup:.2f}" if gain.speedup else ""


def _acceptance(result: Result) -> dict[str, str]:
    shares = enumerate(result.acceptance_by_position, 1)
    return {"Head": result.name, **{str(position): f"{share:.1%}" for position, share in shares}}
