"""One timed pass of an engine over some requests."""

import functools
import operator
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

from specformer_jax.engine.engine import Engine
from specformer_jax.engine.sequence import Job, Request
from specformer_jax.engine.stats import Stats


@dataclass(frozen=True)
class Answer:
    """`steps` counts passes after the prompt's. Times count from when the request was sent."""

    tokens: list[int]
    steps: int
    first_token_seconds: float
    seconds: float


@dataclass(frozen=True)
class Run:
    stats: Stats
    answers: list[Answer]
    seconds: float


def time_run(engine: Engine, requests: Sequence[Request]) -> Run:
    """Keeps a batch of requests in flight, sending the next whenever one ends.

    Nothing is left in the cache from earlier runs, and compilation comes before the clock starts.
    """
    scheduler = engine.scheduler
    scheduler.reserve(len(requests), max(request.limit for request in requests))
    scheduler.forget_prefixes()
    scheduler.stats = Stats()
    sent: dict[Job, float] = {}
    started: dict[Job, float] = {}
    answers: dict[Job, Answer] = {}
    began = time.perf_counter()
    while len(answers) < len(requests):
        for request in requests[len(sent) : len(answers) + scheduler.sizer.most_rows]:
            sent[engine.submit(request)] = time.perf_counter()
        jobs, now = scheduler.tick(), time.perf_counter()
        for job in jobs:
            started.setdefault(job, now)
            if done := job.delta().completion:
                waits = started[job] - sent[job], now - sent[job]
                answers[job] = Answer(done.token_ids, done.steps, *waits)
        scheduler.stats.decode_seconds += time.perf_counter() - now
    return Run(scheduler.stats, [answers[job] for job in sent], time.perf_counter() - began)


def total(runs: Iterable[Run]) -> Stats:
    parts = [run.stats for run in runs]
    sums = {
        field.name: functools.reduce(operator.add, (getattr(part, field.name) for part in parts))
        for field in fields(Stats)
    }
    return Stats(**sums)
