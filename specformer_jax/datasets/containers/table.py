"""CSV and TSV, with whatever delimiter and title a spreadsheet gave them."""

import csv
import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import TextIO

from specformer_jax.datasets.containers.raw_record import TOO_LONG, RawRecord, wrong_encoding
from specformer_jax.datasets.fields import MAX_RECORD_CHARS
from specformer_jax.errors import SpecformerError
from specformer_jax.files.text import is_misread, plain_key

MAX_TITLE_LINES = 50
DELIMITERS = "\t,;|"
# In a table of one column a comma is text, so it is split at a character that text lacks.
_NO_DELIMITER = "\x1f"


@dataclasses.dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    is_padded: bool  # As in `id, prompt`. Spaces around cells are then layout, not text.


def find_header(start: str, wanted: Collection[str]) -> Header | None:
    """The first line that names a `wanted` column. Lines above it are a title."""
    lines = enumerate(start.split("\n")[: MAX_TITLE_LINES + 1], 1)
    headers = [_as_header(line, n, wanted) for n, line in lines if not _is_empty(line)]
    for header, below in zip(headers, [*headers[1:], None], strict=False):
        # A title such as "Prompt" looks like the header of a single column.
        if header and not (below and _width(header) == 1 < _width(below)):
            return header
    return None


def _as_header(line: str, number: int, wanted: Collection[str]) -> Header | None:
    found = []
    for delimiter in (_NO_DELIMITER, *DELIMITERS):
        cells = next(csv.reader([line[: 2**15]], delimiter=delimiter, skipinitialspace=True))
        names = [plain_key(cell) for cell in cells]
        is_prose = any(len(name) > 100 or name.endswith((".", "!")) for name in names)
        if any(name in wanted for name in names) and not is_prose:
            found.append(Header(number, delimiter, names, f"{delimiter} " in line))
    return max(found, key=_width, default=None)


def _width(header: Header) -> int:
    return sum(map(bool, header.names))


def _is_empty(line: str) -> bool:
    """A row of empty cells, or the end of the Markdown fence that a table was pasted in."""
    return re.fullmatch(r'[\s,;|"]*|```\s*', line) is not None


def read_table_records(
    stream: TextIO, name: str, header: Header, wanted: Collection[str]
) -> Iterator[RawRecord]:
    for column in wanted:
        if header.names.count(column) > 1:
            raise SpecformerError(
                f"{name}, line {header.line}: two columns are called '{column}'. Rename one."
            )
    width = max(index for index, column in enumerate(header.names, 1) if column)
    for line, cells, fault in _split_rows(stream, name, header):
        origin = f"{name}, line {line}"
        if fault:
            yield RawRecord(origin, fault=fault)
        elif any(cell.strip() for cell in cells[width:]):
            yield RawRecord(
                origin,
                fault=f"the row has {len(cells)} cells, and the header {width}. Put text that "
                f"holds {header.delimiter!r} in double quotes.",
            )
        elif not _repeats(header, cells):
            yield RawRecord(origin, dict(zip(header.names, cells + [""] * width, strict=False)))


def _repeats(header: Header, cells: list[str]) -> bool:
    """Joined files repeat their header."""
    return len(cells) == len(header.names) and all(
        len(cell) < 200 and plain_key(cell.lstrip("\ufeff")) == column
        for cell, column in zip(cells, header.names, strict=True)
    )


def _split_rows(
    stream: TextIO, name: str, header: Header
) -> Iterator[tuple[int, list[str], str | None]]:
    """The first line, the cells and any fault of each row below the header that is not empty."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    first = header.line + 1
    lines: list[str] = []  # Those of the row being read.

    def read_lines() -> Iterator[str]:
        size = 0
        while line := stream.readline(MAX_RECORD_CHARS + 1):
            size = len(line) + (size if lines else 0)
            if size > MAX_RECORD_CHARS:
                raise SpecformerError(f"{name}, line {first}: {TOO_LONG}")
            lines.append(line)
            yield line

    for number in range(1, first):
        if is_misread(stream.readline()):
            raise SpecformerError(f"{name}, line {number}: {wrong_encoding(stream)}")
    reader = csv.reader(
        read_lines(), delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True
    )
    while True:
        cells, fault = [], None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(lines) == 1 and header.delimiter in ("\t", _NO_DELIMITER):
                cells = lines[0].rstrip("\n").split(header.delimiter)  # Many TSVs never quote.
            else:
                fault = (
                    f"a quote is out of place by line {first + len(lines) - 1}. Put the whole cell "
                    "in double quotes, and double those inside it."
                )
        if any(map(is_misread, lines)):
            fault = wrong_encoding(stream)
        if fault or len(lines) > 1 or not _is_empty(lines[0]):
            yield first, [cell.strip() for cell in cells] if header.is_padded else cells, fault
        first += len(lines)
        lines.clear()
