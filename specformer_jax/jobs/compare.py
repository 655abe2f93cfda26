"""A job's requests again without a drafter."""

from dataclasses import dataclass, replace

from specformer_jax.engine.compare import Difference, first_difference
from specformer_jax.engine.engine import Engine
from specformer_jax.protocol.request import Request


@dataclass(frozen=True)
class Comparison:
    rows: int
    # In tokens a second.
    speed: float
    plain_speed: float
    # By the row's id.
    differences: list[tuple[str | int, Difference]]

    @property
    def speedup(self) -> float | None:
        return self.speed / self.plain_speed if self.plain_speed else None

    @property
    def beyond_rounding(self) -> int:
        return sum(not difference.within_rounding for _, difference in self.differences)

    def as_dict(self) -> dict[str, object]:
        return {
            "plain_decode_tokens_per_second": self.plain_speed,
            "speedup": self.speedup,
            "tokens_equal": not self.differences,
            "rows_differing": len(self.differences),
            "rows_beyond_rounding": self.beyond_rounding,
        }


def compare_with_plain(
    engine: Engine, requests: list[Request], tokens: dict[int, list[int]]
) -> Comparison:
    """`tokens` are what `engine` has just written, by request index."""
    engine.core.release()
    config = replace(engine.config, drafter=None, k=0, draft_budget=None, fallback=None)
    plain = Engine(engine.model, engine.tokenizer, config)
    plain.core.warm_up(len(requests))
    expected = [completion.token_ids for completion in plain.complete(requests)]
    plain.core.release()
    differences = []
    for request, plain_tokens in zip(requests, expected, strict=True):
        actual = tokens[request.index]
        if found := first_difference(engine.model, request, plain_tokens, actual, same_model=True):
            differences.append((request.id, found))
    speeds = engine.stats.decode_tokens_per_second, plain.stats.decode_tokens_per_second
    return Comparison(len(requests), *speeds, differences)
