"""JSON Lines, arrays of any size, and indented objects one after another.

ijson cannot stand in for `_Document`. It gives no line numbers, turns half a surrogate pair into
`?`, and refuses the NaN that Python writes, a trailing comma, a raw tab and joined files' marks.
"""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from specformer_jax.datasets.containers.raw_record import (
    TOO_LONG,
    RawRecord,
    read_lines,
    wrong_encoding,
)
from specformer_jax.datasets.fields import MAX_RECORD_CHARS
from specformer_jax.errors import SpecformerError
from specformer_jax.files.text import is_misread, plain_key

MAX_DEPTH = 100
_TOO_DEEP = f"the record is nested over {MAX_DEPTH} levels deep. Check the file."
_CHUNK_CHARS = 2**16
_WRAPPER_KEYS = ("data", "prompts", "questions", "examples", "records", "rows", "items")
_TURN_KEYS = ({"role", "content"}, {"from", "value"})
_GAP = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)  # A tab typed inside a string is not ambiguous.


def looks_like_json(start: str) -> bool:
    """Prompts may begin with a bracket too, such as `[INST]`, `[1] Who` or `{name}`."""
    start = start.lstrip()
    with contextlib.suppress(ValueError, RecursionError):
        _, end = _DECODER.raw_decode(start)
        if re.match(r" *\w", start[end:]):  # As in: {"a": 1} as YAML, please
            return False
    return bool(re.match(r'(\{\s*["\']|\[\s*(["{\[]|\]\s*$)|\[[\d\s,]+\] *(\n|$))', start))


def read_json_records(
    stream: TextIO, name: str, start: str, wanted: Collection[str]
) -> Iterator[RawRecord]:
    """`start` is how the stream begins, and `wanted` are the keys that mark a record."""
    start = start.lstrip()
    if _opens_array_of_records(start, wanted):
        found = _Document(stream, name).records(in_arrays=True)
    elif _spans_lines(start):
        found = _Document(stream, name).records(in_arrays=False)
    else:
        found = (raw for line in read_lines(stream, name) for raw in _parse_line(line))
    for raw in found:
        if wrapped := _wrapped_records(raw.record, wanted):
            for number, record in enumerate(wrapped, 1):
                yield RawRecord(f"{raw.origin}, item {number}", record)
        elif raw.record is not None or raw.fault:
            yield raw


def _opens_array_of_records(start: str, wanted: Collection[str]) -> bool:
    """An array of token ids or of messages is itself one record."""
    if not start.startswith("["):
        return False
    try:
        first, _ = _DECODER.raw_decode(start[1:].lstrip())
    except (ValueError, RecursionError):
        return True
    keys = {plain_key(key) for key in first} if isinstance(first, dict) else set()
    is_turn = any(keys == own or (keys > own and keys.isdisjoint(wanted)) for own in _TURN_KEYS)
    return not (is_turn or isinstance(first, int))


def _spans_lines(start: str) -> bool:
    """Tells an indented record from a first line of JSON Lines that is only broken."""
    first, _, rest = start.partition("\n")
    first = first.rstrip()
    if first in ("[", "{") or first.endswith("["):
        return True
    is_open = first.endswith(("{", ",")) and not first.endswith("},")
    return is_open and not rest.lstrip().startswith("{")


def _wrapped_records(record: object, wanted: Collection[str]) -> list[Any] | None:
    """The list in `{"data": [...]}`, unless the object is a record itself."""
    if not isinstance(record, dict) or any(key in wanted for key in record):
        return None
    values = {plain_key(key): value for key, value in record.items()}
    lists = [values[key] for key in _WRAPPER_KEYS if isinstance(values.get(key), list)]
    return lists[0] if len(lists) == 1 and not any(key in wanted for key in values) else None


def _parse_line(line: RawRecord) -> Iterator[RawRecord]:
    """Usually one record. Joining files that lack a last newline puts two on a line."""
    if not isinstance(line.record, str):
        yield line
        return
    text, found = line.record, []
    position = _skip_gap(text, 0)
    try:
        while position < len(text):
            record, position = _decode(text, position)
            found.append(RawRecord(line.origin, record))
            position = _skip_gap(text, position)
            if position < len(text) and text[position] != "{":
                raise json.JSONDecodeError("Extra text", text, position)
    except (ValueError, RecursionError) as error:
        found = [RawRecord(line.origin, fault=_explain(error))]
    yield from found


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _decode(text: str, position: int) -> tuple[Any, int]:
    """The value at `position` and where it ends. The limit on depth is the same on any Python."""
    value, end = _DECODER.raw_decode(text, position)
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        groups = [group for group in level if isinstance(group, dict | list)]
        if not groups:
            return value, end
        level = [item for g in groups for item in (g.values() if isinstance(g, dict) else g)]
    raise RecursionError


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits. Put it in quotes."
    if error.msg.startswith("Unterminated") or not error.doc[error.pos :].strip():
        return "the record is cut short. Complete it or remove it."
    problem = error.msg.removesuffix(" at")
    near = error.doc[error.pos : error.pos + 30]
    return f"this is not JSON ({problem} at {near!r}). Correct it, or name a plain text file .txt."


class _Document:
    """JSON whose records span lines, read through a window. A syntax error ends it."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._window, self._position, self._line = "", 0, 1

    def records(self, *, in_arrays: bool) -> Iterator[RawRecord]:
        is_open, count, last_line = False, 0, 0
        while character := self._next_character():
            if in_arrays and character == ("]" if is_open else "["):
                is_open = not is_open
                self._advance(self._position + 1)
            else:
                count += 1
                item = f", item {count}" if self._line == last_line else ""
                last_line = self._line
                yield self._record(f"{self._name}, line {self._line}{item}")
        if is_open:
            raise self._error("the file ends before its closing ]. Copy it again, or close it.")

    def _next_character(self) -> str:
        while True:
            self._advance(_skip_gap(self._window, self._position))
            if self._position < len(self._window) or not self._widen():
                return self._window[self._position : self._position + 1]

    def _record(self, origin: str) -> RawRecord:
        while True:
            try:
                value, end = _decode(self._window, self._position)
            except json.JSONDecodeError as error:
                # Only an open string or an error near the window's edge may mean "read on".
                at_edge = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                if at_edge and self._widen():
                    continue
                rest_of_line = self._window[error.pos :].partition("\n")[0]
                if is_misread(self._window[self._position : error.pos] + rest_of_line):
                    raise self._error(wrong_encoding(self._stream)) from None
                self._advance(error.pos)
                raise self._error(_explain(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._error(_explain(error)) from None
            if end < len(self._window) or not self._widen():
                text = self._window[self._position : end]
                self._advance(end)
                if is_misread(text):
                    return RawRecord(origin, fault=wrong_encoding(self._stream))
                return RawRecord(origin, value)

    def _widen(self) -> bool:
        """Doubles what is unread, which keeps the time spent on a long record linear."""
        unread = len(self._window) - self._position
        if unread > MAX_RECORD_CHARS:
            raise self._error(TOO_LONG)
        more = self._stream.read(min(max(unread, _CHUNK_CHARS), MAX_RECORD_CHARS + 1 - unread))
        if more:
            self._window, self._position = self._window[self._position :] + more, 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _error(self, problem: str) -> SpecformerError:
        return SpecformerError(f"{self._name}, line {self._line}: {problem}")
