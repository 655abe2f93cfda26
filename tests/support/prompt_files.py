"""Small helpers for tests of the prompt reader."""

import io

import pyarrow
from pyarrow import parquet

from specformer_jax.datasets.reader import read_prompts


def parquet_bytes(records):
    buffer = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(records), buffer)
    return buffer.getvalue()


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def texts(source, **options):
    """What each prompt of `source` asks."""
    return [prompt.conversation[-1].content for prompt in read_prompts(source, **options)]
