"""What the readers of all containers share."""

from collections.abc import Iterator
from typing import NamedTuple, TextIO

from specformer_jax.datasets.fields import MAX_RECORD_CHARS
from specformer_jax.files.text import is_misread


class RawRecord(NamedTuple):
    """A record and its place, or the `fault` that spoils it and leaves its neighbours readable."""

    origin: str
    record: object = None
    fault: str | None = None


TOO_LONG = f"the record is over {MAX_RECORD_CHARS:,} characters. Check the file, or split it up."


def wrong_encoding(stream: TextIO) -> str:
    return (
        f"this is not {stream.encoding.upper().removesuffix('-SIG')} text, or holds a zero byte. "
        "Save the file as UTF-8, or name its code page with --encoding (in a config, the source's "
        "`encoding`). Excel's usual one is cp1252 (Windows-1252)."
    )


def read_lines(stream: TextIO, name: str) -> Iterator[RawRecord]:
    """Every line that is not blank."""
    number = 0
    while line := stream.readline(MAX_RECORD_CHARS + 1):
        number += 1
        origin = f"{name}, line {number}"
        if len(line) > MAX_RECORD_CHARS and not line.endswith("\n"):
            yield RawRecord(origin, fault=TOO_LONG)
            while line and not line.endswith("\n"):
                line = stream.readline(2**20)
        elif is_misread(line):
            yield RawRecord(origin, fault=wrong_encoding(stream))
        elif text := line.lstrip("\ufeff").rstrip():  # Joined files have marks in the middle.
            yield RawRecord(origin, text)
