"""Heads, depths and batch sizes, measured in turns against plain decoding."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from specformer_jax.bench import metrics
from specformer_jax.bench.candidate import Candidate, bytes_in_use
from specformer_jax.bench.limits import Limits, roofline_speedup
from specformer_jax.bench.metrics import PLAIN, Result, Rounds, Timing
from specformer_jax.bench.prompts import mix
from specformer_jax.bench.runs import Run, total
from specformer_jax.bench.timing import interleave
from specformer_jax.engine.compare import Difference, first_difference
from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.stats import Stats
from specformer_jax.errors import SpecformerError
from specformer_jax.models.loader import TargetModel
from specformer_jax.progress import Progress, no_progress
from specformer_jax.protocol.request import Request
from specformer_jax.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# Batches in a turn. With fewer, most of the time would go to a batch that is draining.
FEWEST_BATCHES = 2

Entry = tuple[str, EngineConfig]
BASELINE: Entry = PLAIN, EngineConfig(k=0)


@dataclass(frozen=True)
class Sweep:
    model: TargetModel
    tokenizer: Tokenizer
    # Each with its drafter's name.
    lineup: Sequence[Entry]
    sets: Mapping[str, Sequence[Request]]
    progress: Progress = no_progress

    def check_fits(self, batch_size: int) -> None:
        for entry in dict(self.lineup).items():
            self._candidate(entry, batch_size).check_fits()

    def without_loops(self, batch_size: int) -> Self:
        """Without the prompts whose plain answer loops."""
        self.progress("Finding answers that loop", 0, 1)
        answers = self._candidate(BASELINE, batch_size).run(self._requests).answers
        sets = {
            name: [self._requests[i] for i in places if not metrics.loops(answers[i].tokens)]
            for name, places in self._places.items()
        }
        if not any(sets.values()):
            raise SpecformerError("Every answer loops. Use other prompts, or keep those answers.")
        self.progress("Finding answers that loop", 1, 1)
        return replace(self, sets=sets)

    def count(self, batch_size: int) -> Iterator[Result]:
        """Tokens a step alone: one pass for each head and `k`, and no plain decoding."""
        for done, entry in enumerate(self.lineup):
            self.progress(f"Batch {batch_size}", done, len(self.lineup))
            rounds = [[self._candidate(entry, batch_size).run(self._requests)]]
            yield self._result(entry, batch_size, rounds, None, None)
        self.progress(f"Batch {batch_size}", len(self.lineup), len(self.lineup))

    def time(self, batch_size: int, rounds: int, limits: Limits) -> Iterator[Result]:
        """Plain decoding comes first."""
        resting, entries = self._resting_bytes, [BASELINE, *self.lineup]
        candidates = [self._candidate(entry, batch_size) for entry in entries]
        runs = self._take_turns(candidates, batch_size, rounds)
        for candidate in candidates:
            candidate.release()
        plain = runs[candidates[0]]
        for entry, (candidate, own) in zip(entries, runs.items(), strict=True):
            stats = _totals(own)
            bound = roofline_speedup(
                limits, self.model, batch_size, _mean_k(stats), stats.tokens_per_step
            )
            peak = resting + candidate.footprint
            timing = metrics.timing(own, plain, peak, bound, self._differences(own, plain))
            yield self._result(entry, batch_size, own, plain if batch_size == 1 else None, timing)

    def _take_turns(
        self, candidates: Sequence[Candidate], batch_size: int, rounds: int
    ) -> Mapping[Candidate, Rounds]:
        workloads = split(self._requests, batch_size)
        compiling = f"Compiling for batch {batch_size}"
        for done, candidate in enumerate(candidates):
            self.progress(compiling, done, len(candidates))
            candidate.make_room(candidates)
            candidate.warm_up(workloads[0])
        self.progress(compiling, len(candidates), len(candidates))
        turns, all_turns = itertools.count(), len(candidates) * len(workloads) * rounds

        def turn(candidate: Candidate, requests: Sequence[Request]) -> Run:
            self.progress(f"Batch {batch_size}", next(turns), all_turns)
            candidate.make_room(candidates)
            return candidate.run(requests)

        runs = interleave({each: partial(turn, each) for each in candidates}, workloads, rounds)
        self.progress(f"Batch {batch_size}", all_turns, all_turns)
        return runs

    def _result(
        self,
        entry: Entry,
        batch_size: int,
        rounds: Rounds,
        plain: Rounds | None,
        timing: Timing | None,
    ) -> Result:
        name, config = entry
        stats = _totals(rounds)
        sets = {n: metrics.set_metrics(places, rounds, plain) for n, places in self._places.items()}
        return Result(
            head=name,
            k=config.k,
            draft_budget=config.draft_budget,
            batch_size=batch_size,
            tokens_per_step=stats.tokens_per_step,
            kappa=stats.tokens_per_step,
            mean_k=_mean_k(stats),
            acceptance_by_position=stats.acceptance_by_position,
            sets=sets,
            mean_of_sets=metrics.mean_of_sets(list(sets.values())),
            timing=timing,
        )

    def _differences(self, rounds: Rounds, plain: Rounds) -> dict[str, Difference]:
        """Every answer of every round is checked. A prompt's worst difference is kept."""
        expected, found = metrics.answers_of(plain[0]), {}
        answers = {
            (place % len(self._order), tuple(answer.tokens))
            for runs in rounds
            for place, answer in enumerate(metrics.answers_of(runs))
        }
        for place, tokens in sorted(answers):
            name, request = self._order[place]
            pair = expected[place].tokens, tokens
            if difference := first_difference(self.model, request, *pair, same_model=True):
                key = f"{name} {request.id}"
                if key not in found or not difference.within_rounding:
                    found[key] = difference
        return found

    def _candidate(self, entry: Entry, batch_size: int) -> Candidate:
        length = max(request.limit for request in self._requests)
        return Candidate(self.model, self.tokenizer, entry[1], batch_size, length)

    @cached_property
    def _order(self) -> list[tuple[str, Request]]:
        return mix([(name, request) for request in part] for name, part in self.sets.items())

    @cached_property
    def _requests(self) -> list[Request]:
        return [request for _, request in self._order]

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        return {n: [i for i, (own, _) in enumerate(self._order) if own == n] for n in self.sets}

    @cached_property
    def _resting_bytes(self) -> int:
        return bytes_in_use(self.model.mesh)


def split(requests: Sequence[Request], batch_size: int) -> list[Sequence[Request]]:
    """The work of each turn, in order. Short turns see the most nearly equal machine."""
    size = 1 if batch_size == 1 else FEWEST_BATCHES * batch_size
    if len(requests) < size:
        log.info("To fill a batch of %d, the %d prompts are repeated.", batch_size, len(requests))
        return [list(itertools.islice(itertools.cycle(requests), size))]
    turns = len(requests) // size
    edges = [len(requests) * turn // turns for turn in range(turns + 1)]
    return [requests[start:end] for start, end in itertools.pairwise(edges)]


def _mean_k(stats: Stats) -> float:
    return stats.verified_drafts / stats.steps


def _totals(rounds: Rounds) -> Stats:
    stats = total(itertools.chain(*rounds))
    if not stats.steps:
        raise SpecformerError(
            "Every answer ended at its first token, so there is no step to measure. "
            "Raise --max-new-tokens, or use other prompts."
        )
    return stats
