"""What a form of tool call provides."""

import abc
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from specformer_jax.tokenizer.json_schema import Schema
from specformer_jax.tokenizer.lark import Lark

_SPACE = re.compile(r"\s*")


class Call(NamedTuple):
    name: str
    arguments: Any


class ArgumentStream(Protocol):
    name: str

    def feed(self, text: str) -> str:
        """More of the call's arguments as JSON, but never the brace that closes them."""


class UnfinishedCallError(ValueError):
    """The text ends within a value, so a closing mark there was part of that value."""


class ToolFormat(abc.ABC):
    # A text by which its chat templates are known.
    sign: str
    # Around each call, and between two. Without marks, a call is an answer of its own.
    opening: str
    closing: str
    separator: str
    # How such an answer begins, leaving out whitespace.
    starts: tuple[str, ...] = ()
    # The grammar of an answer that is none.
    other_answers = r"/\s*[^\s{](?s:.*)/"
    # Whether the arguments are written one by one, and not as a JSON object.
    has_bare_values = False

    @abc.abstractmethod
    def render(self, call: Call) -> str:
        """As its chat templates write it, with the marks."""

    @abc.abstractmethod
    def grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        """Of what stands between the marks."""

    @abc.abstractmethod
    def parse(self, text: str, tools: Mapping[str, Schema]) -> tuple[list[Call], int]:
        """The calls in a text that follows the opening mark, and where their closing mark ends.

        The end of the text may stand for that mark. Raises ValueError if they are malformed.
        """

    @abc.abstractmethod
    def stream(self, text: str, tools: Mapping[str, Schema]) -> tuple[ArgumentStream, int] | None:
        """For a call that has come as far as its arguments, with the place where they begin."""

    def render_all(self, calls: Sequence[Call]) -> str:
        """Those of one turn."""
        return self.separator.join(map(self.render, calls))

    def grammar_of_all(self, lark: Lark, calls: str) -> str:
        """With whatever stands around all the calls of a turn."""
        return calls

    def end_of_call(self, text: str, place: int) -> int:
        """After the closing mark that must come next."""
        place = skip_space(text, place)
        if place < len(text) and not (self.closing and text.startswith(self.closing, place)):
            raise ValueError("Other text follows the call.")
        return min(place + len(self.closing), len(text))


def skip_space(text: str, place: int) -> int:
    found = _SPACE.match(text, place)
    return found.end() if found else place
