"""Parquet files."""

import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from specformer_jax.datasets.containers.raw_record import RawRecord
from specformer_jax.errors import SpecformerError


def read_parquet_records(stream: IO[bytes], name: str, *, can_seek: bool) -> Iterator[RawRecord]:
    if not can_seek:  # The index is at the file's end.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            yield from read_parquet_records(copy, name, can_seek=True)
        return

    import pyarrow
    from pyarrow import parquet

    number = 0
    try:
        file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        for batch in file.iter_batches(batch_size=256, use_threads=False):
            for record in batch.to_pylist():
                number += 1
                if any(value is not None for value in record.values()):
                    yield RawRecord(f"{name}, row {number}", _without_absent_keys(record, 0))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        reason = ascii(str(error).partition("\n")[0][:120])
        raise SpecformerError(
            f"{name} is cut short or is not Parquet ({reason}). Copy it again."
        ) from error


def _without_absent_keys(value: Any, depth: int) -> Any:
    """A column gives each object the keys of all, so one tool would get another's parameters.

    The record and its messages keep their nulls, which the reader knows for blanks.
    """
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if item is not None or depth < 2)
        return {key: _without_absent_keys(item, depth + 1) for key, item in kept}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_absent_keys(item, depth) for item in value]
    return value
