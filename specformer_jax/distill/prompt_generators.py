"""Runs many conversations at once, each written as if it had the model to itself."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from specformer_jax.distill.loops import LoopFinder
from specformer_jax.engine.engine import Engine
from specformer_jax.engine.sequence import Sequence
from specformer_jax.engine.step import MAX_STEPS
from specformer_jax.protocol.request import Request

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

    A generator's next request runs at once, while the cache still holds its prefix. Sequences end
    only on the device, so the shape of every pass, and with it the rounding, is free of timing.
    """
    pending = enumerate(generators)
    waiting: dict[Sequence, _Waiting[Result]] = {}

    def advance(
        number: int, generator: PromptGenerator[Result], tokens: list[int] | None
    ) -> Iterator[tuple[int, Result]]:
        try:
            request = next(generator) if tokens is None else generator.send(tokens)
        except StopIteration as stop:
            yield number, stop.value
        else:
            engine.core.warm_up(engine.batch_size)
            waiting[engine.core.add_request(request)] = _Waiting(number, generator)

    engine.core.reset_prefix_cache()
    try:
        while True:
            while len(waiting) < engine.batch_size and (new := next(pending, None)):
                yield from advance(*new, None)
            if not waiting:
                return
            engine.core.step()
            for sequence, entry in list(waiting.items()):
                entry.loops.update(sequence.tokens)
                if sequence.finish_reason:
                    del waiting[sequence]
                    yield from advance(
                        entry.number, entry.generator, sequence.tokens[: entry.loops.start]
                    )
                elif entry.loops.start is not None:
                    # The nearest end that this call and the one in flight cannot have passed.
                    most_tokens = 2 * MAX_STEPS * (engine.config.longest_chain + 1)
                    sequence.lower_cap(entry.loops.read + most_tokens + 1)
    finally:
        engine.core.abort_all()
