"""Runs many conversations at once, each written as if it had the model to itself."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from specformer_jax.distill.loops import LoopFinder
from specformer_jax.engine.engine import Engine
from specformer_jax.engine.sequence import Job, Request
from specformer_jax.engine.step import LONGEST_BURST

Result = TypeVar("Result")
# It yields a request, and is sent the tokens that the model wrote, cut where they start to loop.
PromptGenerator = Generator[Request, list[int], Result]


@dataclass
class _Waiting(Generic[Result]):
    number: int
    generator: PromptGenerator[Result]
    loops: LoopFinder = field(default_factory=LoopFinder)


def run_generators(
    engine: Engine, generators: Iterable[PromptGenerator[Result]]
) -> Iterator[tuple[int, Result]]:
    """Each generator's number and result, as it ends.

    A generator's next request runs at once, while the cache still holds its prefix. Rows end only
    on the device, so the shape of every pass, and with it the rounding, is free of timing.
    """
    scheduler, pending = engine.scheduler, enumerate(generators)
    waiting: dict[Job, _Waiting[Result]] = {}

    def advance(
        number: int, generator: PromptGenerator[Result], tokens: list[int] | None
    ) -> Iterator[tuple[int, Result]]:
        try:
            request = next(generator) if tokens is None else generator.send(tokens)
        except StopIteration as stop:
            yield number, stop.value
        else:
            scheduler.reserve(scheduler.sizer.most_rows, scheduler.sizer.longest)
            waiting[engine.submit(request)] = _Waiting(number, generator)

    scheduler.forget_prefixes()
    try:
        while True:
            while len(waiting) < scheduler.sizer.most_rows and (new := next(pending, None)):
                yield from advance(*new, None)
            if not waiting:
                return
            scheduler.tick()
            for job, row in list(waiting.items()):
                row.loops.update(job.tokens)
                if job.finish_reason:
                    del waiting[job]
                    yield from advance(row.number, row.generator, job.tokens[: row.loops.start])
                elif row.loops.start is not None:
                    # The nearest end that no burst can have passed, however long it ran.
                    burst = LONGEST_BURST * (scheduler.sizer.deepest + 1)
                    _lower_cap(job, row.loops.read + burst + 1)
    finally:
        scheduler.cancel_all()


def _lower_cap(job: Job, cap: int) -> None:
    sampling = job.request.sampling
    if cap < sampling.max_new_tokens:
        job.request = replace(job.request, sampling=replace(sampling, max_new_tokens=cap))
