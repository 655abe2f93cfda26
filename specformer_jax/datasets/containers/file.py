"""One file or stream: its compression and format, told from how it begins."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import IO, Any, TextIO

from specformer_jax.datasets.containers.json_records import looks_like_json, read_json_records
from specformer_jax.datasets.containers.parquet import read_parquet_records
from specformer_jax.datasets.containers.raw_record import RawRecord, read_lines, wrong_encoding
from specformer_jax.datasets.containers.table import Header, find_header, read_table_records
from specformer_jax.errors import SpecformerError
from specformer_jax.files.text import is_misread, open_text

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_PARQUET_SUFFIXES = (".parquet", ".pq")
SUFFIXES = (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, *_PARQUET_SUFFIXES, ".txt")

_START_BYTES = 2**16
_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh[1-9]1AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file. Save it as CSV or plain text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or pipe it in with zstdcat",
    b"%PDF-": "a PDF. Save it as plain text",
    b"{\\rtf": "rich text. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}


def format_suffix(name: str) -> str:
    """`.csv` for `a.CSV.gz`."""
    return PurePosixPath(re.sub(r"\.(gz|bz2|xz)$", "", name.lower())).suffix


def read_file_records(
    stream: IO[bytes], name: str, wanted: Collection[str], encoding: str | None = None
) -> Iterator[RawRecord]:
    """The records in `stream`, which is left open. `wanted` are the fields that mark a record."""
    buffered = io.BufferedReader(_Borrowed(stream), _START_BYTES)
    start = buffered.peek()
    for magic, decompress in _DECOMPRESSORS.items():
        if re.match(magic, start):
            try:
                plain = io.BufferedReader(_Borrowed(decompress(buffered)), _START_BYTES)
                yield from _read_plain(plain, name, wanted, encoding)
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                raise SpecformerError(
                    f"{name} is cut short or damaged ({error}). Copy it again."
                ) from error
            return
    if start.startswith(b"PAR1") and stream.seekable():
        yield from read_parquet_records(stream, name, can_seek=True)
    else:
        yield from _read_plain(buffered, name, wanted, encoding)


class _Borrowed(io.RawIOBase):
    """Lends a stream to wrappers, which would close it. Reads are full, even from a pipe."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _read_plain(
    stream: "io.BufferedReader[_Borrowed]", name: str, wanted: Collection[str], encoding: str | None
) -> Iterator[RawRecord]:
    start = stream.peek()
    for magic, advice in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise SpecformerError(f"{name} is {advice}.")
    if start.startswith(b"PAR1") or format_suffix(name) in _PARQUET_SUFFIXES:
        return read_parquet_records(stream, name, can_seek=False)
    text = open_text(stream, start, encoding)
    beginning = open_text(io.BytesIO(start), start, encoding).read()
    if "\0" in beginning.partition("\n")[0]:
        raise SpecformerError(
            f"{name} is not text, or is UTF-16 with no byte-order mark: line 1 holds a zero byte. "
            "Give JSON, Parquet, CSV, TSV or plain text, or --encoding utf-16-le."
        )
    return _read_text(text, name, beginning, wanted)


def _read_text(
    stream: TextIO, name: str, start: str, wanted: Collection[str]
) -> Iterator[RawRecord]:
    suffix = format_suffix(name)
    if suffix in _JSON_SUFFIXES or looks_like_json(start):
        return read_json_records(stream, name, start, wanted)
    header = find_header(start, wanted)
    if header and (suffix in _TABLE_SUFFIXES or _is_plainly_a_header(header, suffix)):
        return read_table_records(stream, name, header, wanted)
    if suffix in _TABLE_SUFFIXES and start.strip():
        # The last character may be cut in two.
        for number, line in enumerate(start[:-1].split("\n"), 1):
            if is_misread(line):
                raise SpecformerError(f"{name}, line {number}: {wrong_encoding(stream)}")
        first_line = start.strip().partition("\n")[0][:80]
        raise SpecformerError(
            f"{name} has no header with any of the columns {', '.join(wanted)}. It begins "
            f"{first_line!r}. Name the column with the `field` option, or name the file .txt if "
            "each line is a prompt."
        )
    return read_lines(stream, name)


def _is_plainly_a_header(header: Header, suffix: str) -> bool:
    """Where the name does not say "table". Excel saves tab-separated text as .txt."""
    if len(header.names) == 1:
        return header.line == 1 and suffix != ".txt"
    if suffix == ".txt" and header.line > 1 and header.delimiter != "\t":
        return False
    return not header.is_padded and all(re.fullmatch(r"\w{0,40}", name) for name in header.names)
