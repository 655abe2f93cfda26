"""`tfds:NAME[/CONFIG][:VERSION][:SPLIT]`, or `tfds:FOLDER[:SPLIT]`, without TensorFlow."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from specformer_jax.datasets.containers.raw_record import RawRecord
from specformer_jax.datasets.containers.splits import choose_split
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import as_path

_NAME = re.compile(r"tfds:(.*?)(?::([A-Za-z]\w*)(\[.*\])?)?", re.DOTALL)
_CATALOGUE_NAME = re.compile(r"\w+(/[\w.-]+)?(:[\d.*]+)?")
_BATCH = 256


def read_tfds_records(source: str) -> Iterator[RawRecord]:
    match = _NAME.fullmatch(source)
    assert match
    name, split, portion = match.groups()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the model's text.
            builder = _prepare(name)
            split = choose_split(source, split, list(builder.info.splits))
            records = builder.as_data_source(split=split + (portion or ""))
        for first in range(0, len(records), _BATCH):
            indices = list(range(first, min(first + _BATCH, len(records))))
            for number, record in enumerate(records.__getitems__(indices), first + 1):
                yield RawRecord(f"{source}, row {number}", _as_rows(record))
    except SpecformerError:
        raise
    except Exception as error:  # Builders are programs, and fail in their own ways.
        reason = str(error).strip().partition("\n")[0][:300]
        raise SpecformerError(
            f"Cannot read {source}: {reason.rstrip('.')}. {_advice(error)}"
        ) from error


def _advice(error: Exception) -> str:
    if nearest := re.search(r"Did you mean: \S+ -> (\S+)", str(error)):
        return f"Did you mean tfds:{nearest[1]}?"
    # TFDS raises these anew, with the module's name in the text only.
    if not (missing := re.search(r"No module named '(\w+)", str(error))):
        return "Check the name and TFDS_DATA_DIR."
    if missing[1] == "array_record":
        return "TFDS needs array-record, which is for Linux. Give the prompts as a file or as hf:."
    return (
        f"Its builder needs the package {missing[1]}. Install that, or prepare the data set "
        "elsewhere with `tfds build --file_format array_record` and give tfds:FOLDER."
    )


def _prepare(name: str) -> Any:
    """The builder of a data set that is on disk, in a format that needs no TensorFlow."""
    import tensorflow_datasets as tfds

    tfds.disable_progress_bar()  # Its bars would be drawn over ours.
    if (as_path(name) / "dataset_info.json").exists():
        builder = tfds.builder_from_directory(as_path(name))
    elif _CATALOGUE_NAME.fullmatch(name):
        builder = tfds.builder(name)
    else:
        raise SpecformerError(
            f"tfds:{name} is neither a name nor a prepared folder, which holds dataset_info.json."
        )
    if not builder.is_prepared():
        builder.download_and_prepare(
            file_format="array_record",
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
        )
    if not builder.info.available_file_formats() & tfds.core.FileFormat.with_random_access():
        raise SpecformerError(
            f"{builder.data_dir} was prepared as TFRecord, which needs TensorFlow. Prepare it with "
            "file_format='array_record', or set TFDS_DATA_DIR to a new folder."
        )
    return builder


def _as_rows(value: Any) -> Any:
    """TFDS keeps a list of messages as one list of roles and one of contents. This undoes that."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, dict):
        return value
    return {key: _transposed(_as_rows(item)) for key, item in value.items()}


def _transposed(value: Any) -> Any:
    if not isinstance(value, dict) or not all(isinstance(v, list) for v in value.values()):
        return value
    if len({len(column) for column in value.values()}) != 1:
        return value
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
