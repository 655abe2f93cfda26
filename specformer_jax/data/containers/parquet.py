"""Parquet files."""

import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

from specformer_jax.data.containers.raw_record import RawRecord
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
                    yield RawRecord(f"{name}, row {number}", record)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        reason = ascii(str(error).partition("\n")[0][:120])
        raise SpecformerError(
            f"{name} is cut short or is not Parquet ({reason}). Copy it again."
        ) from error
