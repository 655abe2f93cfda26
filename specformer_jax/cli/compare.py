"""`decode --compare`: the same requests again without a drafter."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from specformer_jax.cli.terminal import count, explain_wait, say
from specformer_jax.engine.compare import Difference, first_difference
from specformer_jax.engine.engine import Engine
from specformer_jax.errors import SpecformerError
from specformer_jax.protocol.request import Request

DIFFERENCES_NAMED = 10


@dataclass
class Comparison:
    requests: list[Request] = field(default_factory=list)
    # Of the speculative run, by request index.
    tokens: dict[int, list[int]] = field(default_factory=dict)
    differences: list[tuple[str | int, Difference]] = field(default_factory=list)

    def note_requests(self, requests: Iterable[Request]) -> Iterator[Request]:
        for request in requests:
            self.requests.append(request)
            yield request

    def run(self, engine: Engine) -> dict[str, object]:
        """Decodes plainly, prints the comparison, and returns it for the stats."""
        engine.release()
        config = replace(engine.config, drafter=None, k=0, draft_budget=None, fallback=None)
        with explain_wait("Decoding again without drafts.", seconds=0):
            plain = Engine(engine.model, engine.tokenizer, config)
            plain.reserve(len(self.requests), max(request.limit for request in self.requests))
            expected = [completion.token_ids for completion in plain.complete(self.requests)]
        plain.release()
        for request, tokens in zip(self.requests, expected, strict=True):
            actual = self.tokens[request.index]
            if found := first_difference(engine.model, request, tokens, actual, same_model=True):
                self.differences.append((request.id, found))

        fast, slow = engine.stats.decode_tokens_per_second, plain.stats.decode_tokens_per_second
        speedup = fast / slow if slow else None
        say(f"Plain:       {slow:8,.1f} tokens/s")
        say(f"Speculative: {fast:8,.1f} tokens/s" + (f" ({speedup:.2f}x)" if speedup else ""))
        self._report_differences()
        return {
            "plain_decode_tokens_per_second": slow,
            "speedup": speedup,
            "tokens_equal": not self.differences,
            "rows_differing": len(self.differences),
            "rows_beyond_rounding": self._beyond_rounding,
        }

    def raise_if_lossy(self) -> None:
        if self._beyond_rounding:
            raise SpecformerError(
                f"Rounding does not explain the difference in {count(self._beyond_rounding, 'row')}"
                ". This is a fault in specformer-jax: please report it, and use --k 0 meanwhile."
            )

    @property
    def _beyond_rounding(self) -> int:
        return sum(not difference.within_rounding for _, difference in self.differences)

    def _report_differences(self) -> None:
        rows = len(self.requests)
        if not self.differences:
            say(f"The tokens are equal in {count(rows, 'row')} of {rows:,}.")
            return
        say(f"The tokens differ in {count(len(self.differences), 'row')} of {rows:,}:")
        worst_first = sorted(self.differences, key=lambda pair: pair[1].within_rounding)
        for row, difference in worst_first[:DIFFERENCES_NAMED]:
            verdict = "within" if difference.within_rounding else "BEYOND"
            say(
                f"  row {row!r} from token {difference.position}: the logit margin of "
                f"{difference.margin:.2g} is {verdict} rounding ({difference.tolerance:.2g})"
            )
