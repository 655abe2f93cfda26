"""One timed pass of an engine over some requests."""

import functools
import operator
import time
from collections import abc
from dataclasses import dataclass, fields

from specformer_jax.engine.engine import Engine
from specformer_jax.engine.sequence import Sequence
from specformer_jax.engine.speculation.memory import Sharing
from specformer_jax.engine.stats import Stats
from specformer_jax.protocol.request import Request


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


def time_run(engine: Engine, requests: abc.Sequence[Request], keeps_prefixes: bool = False) -> Run:
    """Keeps a batch of requests in flight, sending the next whenever one ends.

    Compilation comes before the clock starts. The cache is emptied, unless it `keeps_prefixes`.
    Each request starts with no answer remembered.
    """
    engine.core.sharing = Sharing.NONE
    engine.core.warm_up(len(requests))
    if not keeps_prefixes:
        engine.core.reset_prefix_cache()
    engine.core.reset_stats()
    sent: dict[Sequence, float] = {}
    started: dict[Sequence, float] = {}
    answers: dict[Sequence, Answer] = {}
    began = time.perf_counter()
    while len(answers) < len(requests):
        for request in requests[len(sent) : len(answers) + engine.batch_size]:
            sent[engine.core.add_request(request)] = time.perf_counter()
        gained, now = engine.core.step(), time.perf_counter()
        for sequence in gained:
            started.setdefault(sequence, now)
            if done := sequence.delta().completion:
                waits = started[sequence] - sent[sequence], now - sent[sequence]
                answers[sequence] = Answer(done.token_ids, done.steps, *waits)
        engine.stats.decode_seconds += time.perf_counter() - now
    return Run(engine.stats, [answers[sequence] for sequence in sent], time.perf_counter() - began)


def total(runs: abc.Iterable[Run]) -> Stats:
    parts = [run.stats for run in runs]
    sums = {
        field.name: functools.reduce(operator.add, (getattr(part, field.name) for part in parts))
        for field in fields(Stats)
    }
    return Stats(**sums)
