"""A chat: its turns, and each answer as it is written."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator

from specformer_jax.datasets.records import parse_record
from specformer_jax.engine.engine import Engine
from specformer_jax.engine.sequence import Sequence
from specformer_jax.errors import SpecformerError
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.prompt import Message, Prompt

log = logging.getLogger(__name__)

# Of the max length: what the earlier turns must leave to an answer.
ANSWER_SHARE = 0.25


class Conversation:
    def __init__(self, engine: Engine, sampling: Sampling, system: str | None) -> None:
        if not engine.tokenizer.has_template:
            raise SpecformerError(
                f"{engine.model.name} has no chat template. Choose an instruction-tuned model, or "
                "continue a text with `specformer decode`."
            )
        self._engine, self._sampling = engine, sampling
        self._system = [] if system is None else [Message("system", system)]
        self._exchanges: list[tuple[Message, Message]] = []
        self._answers = 0
        # What would fail at every turn fails now.
        engine.request(self._prompt("Hi", [], "The chat"), sampling, False, 0)

    def answer(
        self, question: str, write: Callable[[str, bool], None], is_stopped: threading.Event
    ) -> Sequence:
        """`write` gets each piece of text, and whether it was drafted.

        An answer that is stopped stays in the conversation as far as it got.
        """
        engine, text = self._engine, ""
        engine.core.reset_stats()
        sequence = engine.core.add_request(self._request(question), is_streamed=True)
        try:
            while not (sequence.finish_reason or is_stopped.is_set()):
                if sequence in engine.core.step():
                    start, text = len(text), text + sequence.delta().text
                    for piece, is_drafted in _pieces(text, start, sequence.drafted):
                        write(piece, is_drafted)
        finally:
            engine.core.abort_all()
        if text or sequence.finish_reason:
            self._exchanges.append((Message("user", question), Message("assistant", text)))
            self._answers += 1
        return sequence

    def clear(self) -> None:
        self._exchanges = []

    def _request(self, question: str) -> Request:
        """The earliest turns give way when room runs out."""
        engine, kept = self._engine, self._exchanges
        room = min(self._sampling.max_new_tokens, ANSWER_SHARE * engine.max_length)
        while kept and self._tokens(question, kept) + room > engine.max_length:
            kept = kept[(len(kept) + 1) // 2 :]  # Many at once, since the rest are read again.
        request = engine.request(self._prompt(question, kept), self._sampling, False, self._answers)
        if forgotten := len(self._exchanges) - len(kept):
            plural = "s" if forgotten > 1 else ""
            log.info("Forgot the first %d exchange%s, to make room.", forgotten, plural)
        self._exchanges = kept
        return request

    def _tokens(self, question: str, exchanges: list[tuple[Message, Message]]) -> int:
        return len(self._engine.tokenizer.encode_prompt(self._prompt(question, exchanges)))

    def _prompt(
        self, question: str, exchanges: list[tuple[Message, Message]], origin: str = "Your message"
    ) -> Prompt:
        earlier = (*self._system, *itertools.chain(*exchanges))
        return Prompt(origin, messages=(*earlier, *parse_record(question, origin).conversation))


def _pieces(text: str, start: int, drafted: list[range]) -> Iterator[tuple[str, bool]]:
    """The text from `start`, cut where drafts begin and end."""
    for span in drafted:
        if span.stop > start:
            yield text[start : span.start], False
            yield text[max(start, span.start) : span.stop], True
            start = span.stop
    yield text[start:], False
