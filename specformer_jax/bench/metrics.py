"""The paper's measures, from runs."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from specformer_jax.bench.runs import Answer, Run, total
from specformer_jax.bench.timing import Spread, ratio
from specformer_jax.engine.compare import Difference
from specformer_jax.engine.config import DraftLength

PLAIN = "plain"
LOOP_GRAM, MIN_DISTINCT = 8, 0.8

# The runs of each round.
Rounds = Sequence[Sequence[Run]]


@dataclass(frozen=True)
class Gain:
    """Over some answers. None where there are none, or where it cannot be known."""

    answers: int
    tokens_per_step: float | None
    # Known only at batch 1, since the rows of a wider batch share their time.
    speedup: Spread | None


@dataclass(frozen=True)
class SetMetrics:
    all: Gain
    without_loops: Gain


@dataclass(frozen=True)
class Timing:
    """Spreads are over the rounds. The two waits are each round's mean over its requests."""

    tokens_per_second: Spread
    speedup: Spread
    theta: Spread
    first_token_seconds: Spread
    answer_seconds: Spread
    # With the prompts' time counted.
    end_to_end_seconds: Spread
    end_to_end_speedup: Spread
    peak_bytes: int
    modelled_roofline_speedup: float
    # From plain decoding, by set and prompt id.
    differences: Mapping[str, Difference]


@dataclass(frozen=True)
class Result:
    head: str
    k: DraftLength
    draft_budget: float | None
    batch_size: int
    tokens_per_step: float
    # The paper's name for it, where a step verifies one chain.
    kappa: float
    # Drafts verified a row and step.
    mean_k: float
    acceptance_by_position: list[float]
    sets: Mapping[str, SetMetrics]
    mean_of_sets: SetMetrics
    timing: Timing | None

    @property
    def name(self) -> str:
        budget = "" if self.draft_budget is None else f", budget {self.draft_budget:g}"
        return self.head if self.k == 0 else f"{self.head}, k={self.k}{budget}"


def loops(tokens: Sequence[int]) -> bool:
    """An answer that repeats itself would flatter any drafter."""
    grams = [tuple(tokens[i : i + LOOP_GRAM]) for i in range(len(tokens) - LOOP_GRAM + 1)]
    return len(set(grams)) < MIN_DISTINCT * len(grams)


def answers_of(runs: Iterable[Run]) -> list[Answer]:
    return [answer for run in runs for answer in run.answers]


def speeds(rounds: Rounds) -> list[float]:
    return [total(runs).decode_tokens_per_second for runs in rounds]


def theta(rounds: Rounds, plain: Rounds) -> Spread:
    """Kappa over the speedup: what a step costs, in plain steps."""
    speedups = [fast / slow for fast, slow in zip(speeds(rounds), speeds(plain), strict=True)]
    return ratio([total(runs).tokens_per_step for runs in rounds], speedups)


def timing(
    rounds: Rounds,
    plain: Rounds,
    peak_bytes: int,
    roofline: float,
    differences: Mapping[str, Difference],
) -> Timing:
    def seconds(rounds: Rounds) -> list[float]:
        return [sum(run.seconds for run in runs) for runs in rounds]

    def mean(wait: str) -> Spread:
        return Spread.of(
            statistics.mean(getattr(answer, wait) for answer in answers_of(runs)) for runs in rounds
        )

    return Timing(
        tokens_per_second=Spread.of(speeds(rounds)),
        speedup=ratio(speeds(rounds), speeds(plain)),
        theta=theta(rounds, plain),
        first_token_seconds=mean("first_token_seconds"),
        answer_seconds=mean("seconds"),
        end_to_end_seconds=Spread.of(seconds(rounds)),
        end_to_end_speedup=ratio(seconds(plain), seconds(rounds)),
        peak_bytes=peak_bytes,
        modelled_roofline_speedup=roofline,
        differences=differences,
    )


def set_metrics(places: Sequence[int], rounds: Rounds, plain: Rounds | None) -> SetMetrics:
    """For the answers at `places` in each round. `plain` is None where rows share their time."""
    first = answers_of(rounds[0])
    sound = [place for place in places if not loops(first[place].tokens)]
    return SetMetrics(_gain(places, rounds, plain), _gain(sound, rounds, plain))


def _gain(places: Sequence[int], rounds: Rounds, plain: Rounds | None) -> Gain:
    def chosen(rounds: Rounds) -> list[list[Answer]]:
        return [[answers[place] for place in places] for answers in map(answers_of, rounds)]

    def tokens(answers: Iterable[Answer]) -> int:
        return sum(len(answer.tokens) - 1 for answer in answers)

    def speed(answers: Sequence[Answer]) -> float:
        return tokens(answers) / sum(a.seconds - a.first_token_seconds for a in answers)

    ours, theirs = chosen(rounds), chosen(plain or ())
    if not all(map(tokens, ours + theirs)):
        return Gain(len(places), None, None)
    steps = sum(answer.steps for answers in ours for answer in answers)
    speedup = ratio([*map(speed, ours)], [*map(speed, theirs)]) if theirs else None
    return Gain(len(places), sum(map(tokens, ours)) / steps, speedup)


def mean_of_sets(sets: Sequence[SetMetrics]) -> SetMetrics:
    """Each set weighs the same, as in the paper."""
    return SetMetrics(_mean([s.all for s in sets]), _mean([s.without_loops for s in sets]))


def _mean(gains: Sequence[Gain]) -> Gain:
    steps = [gain.tokens_per_step for gain in gains if gain.tokens_per_step]
    speedups = [vars(gain.speedup).values() for gain in gains if gain.speedup]
    return Gain(
        sum(gain.answers for gain in gains),
        statistics.mean(steps) if steps else None,
        Spread(*map(statistics.mean, zip(*speedups, strict=True))) if speedups else None,
    )
