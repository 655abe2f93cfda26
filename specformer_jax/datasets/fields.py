"""A record's fields, and their values as text and numbers."""

import json
import numbers
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from specformer_jax.files.text import plain_key

MAX_RECORD_CHARS = 2**24
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

Value = TypeVar("Value")


class BadRecordError(Exception):
    """What is wrong with a record, before its origin is put in front."""


class Fields:
    """A mapping whose keys may have any spelling, and in which a blank counts as absent."""

    def __init__(self, record: Mapping[Any, Any]) -> None:
        self.values: dict[str, Any] = {}
        self.repeated: set[str] = set()
        self.used: set[str] = set()
        for key, value in record.items():
            name, value = plain_key(str(key)), _decoded(value)
            if is_blank(self.values.get(name)):
                self.values[name] = value
            elif not is_blank(value):
                self.repeated.add(name)

    def first(self, *names: str) -> tuple[str, Any]:
        """The first of `names` that has a value, and that value. ("", None) if none has."""
        for name in names:
            if name in self.values and not is_blank(self.values[name]):
                if name in self.repeated:
                    raise BadRecordError(f"two fields are called '{name}'. Rename one.")
                self.used.add(name)
                return name, self.values[name]
        return "", None

    def optional(self, read: Callable[[Any], Value | None], *names: str) -> Value | None:
        """The first of `names` that `read` makes sense of, unless the prompt was made from it.

        Data sets use such names for other things too. A field of another form stays unused.
        """
        for name in names:
            if name in self.values and name not in self.used and self.first(name)[0]:
                if (value := read(self.values[name])) is not None:
                    return value
                self.used.remove(name)
        return None

    def unused(self) -> dict[str, Any]:
        rest = ((name, value) for name, value in self.values.items() if name not in self.used)
        return {name: value for name, value in rest if name and not is_blank(value)}

    def named(self, path: str) -> Any:
        """The field that the user named, where `a.b` looks inside `a`."""
        name = plain_key(path)
        if name in self.values:
            return self.first(name)[1]
        outer, _, inner = name.partition(".")
        if inner and isinstance(self.values.get(outer), Mapping):
            self.used.add(outer)
            return Fields(self.values[outer]).named(inner)
        raise BadRecordError(f"there is no field '{path}'. {self.listing()}")

    def listing(self) -> str:
        return (
            f"Its fields are: {', '.join(name[:40] for name in list(self.values)[:20]) or 'none'}."
        )


def _decoded(value: Any) -> Any:
    """TFDS, and Parquet from some writers, hold text as bytes."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def as_text(value: Any, name: str) -> str:
    value = _decoded(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str):
        raise BadRecordError(f"{name} should be text, but is {show(value)}.")
    if len(value) > MAX_RECORD_CHARS:
        raise BadRecordError(f"{name} is over {MAX_RECORD_CHARS:,} characters. Split it up.")
    if ("\0" in value or not value.isascii()) and (found := _NOT_TEXT.search(value)):
        near = ascii(value[max(0, found.start() - 20) : found.end()])
        advice = "Remove the zero byte." if found[0] == "\0" else "Save it as UTF-8."
        raise BadRecordError(f"{name} is not valid text at the end of {near}. {advice}")
    return value


def as_structure(value: Any) -> Any:
    """An array, or JSON in a cell or a string, as lists and mappings. Anything else as it is."""
    if isinstance(value, str | bytes):
        try:
            is_prose = isinstance(value, str) and value[:1].isalpha()  # Failing to parse is slow.
            return value if is_prose else json.loads(value)
        except (ValueError, RecursionError):
            return value
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def as_list(value: Any) -> list[Any] | None:
    return items if isinstance(items := as_structure(value), list) else None


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    return items if isinstance(items := as_structure(value), Mapping) else None


def as_flag(value: Any) -> bool | None:
    return _FLAGS.get(str(value).strip().lower())


def as_token_ids(value: Any) -> tuple[int, ...]:
    if not (ids := as_list(value)):
        raise BadRecordError(f"'input_ids' should be a list of token ids, but is {show(value)}.")
    return tuple(_integer(token, "a token id", 0, 2**31 - 1) for token in ids)


def as_whole_number(name: str, value: Any, *, least: int, most: int) -> int | None:
    return None if value is None else _integer(value, f"'{name}'", least, most)


def _integer(value: Any, name: str, least: int, most: int) -> int:
    # Spreadsheets keep numbers as text, and pandas turns a column with gaps into floats.
    if isinstance(value, str) and re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+?0?[0-9]", value):
        value = float(value)  # A larger power of ten would mean that digits were rounded away.
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([0-9]{1,19})([.,]0)?\s*", value)):
        value = int(match[1])
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    is_integer = isinstance(value, int | numbers.Integral) and not isinstance(value, bool)
    if is_integer and least <= int(value) <= most:
        return int(value)
    raise BadRecordError(
        f"{name} should be a whole number from {least} to {most:,}, but is {show(value)}."
    )


def is_blank(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return not value or value.isspace()
    if isinstance(value, float):
        return value != value  # NaN, which pandas writes for a gap.
    return value is None or (isinstance(value, list | tuple) and not value)


def show(value: Any) -> str:
    return reprlib.repr(value)[:80]
