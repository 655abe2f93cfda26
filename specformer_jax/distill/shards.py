"""A corpus as it is stored: a manifest, and shards that never change once they are there."""

import contextlib
import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any, Self, TypeVar

import numpy as np
import pydantic
import safetensors.numpy
from etils import epath

from specformer_jax.distill.corpus import Sequences
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import as_path, explain_failure, read_json, write_atomically

FORMAT_VERSION = 1
MANIFEST = "corpus.json"

Record = TypeVar("Record")


@dataclass(frozen=True)
class Manifest:
    """Who wrote a corpus, and the settings that decide what it holds."""

    model: str
    model_fingerprint: str
    tokenizer_fingerprint: str
    recipe: dict[str, Any]
    # Of a model from the hub. Not in the tag: another commit may hold the same model.
    revision: str | None = None
    commits: dict[str, str] = field(default_factory=dict)
    # When it began, in ISO 8601, if the chat template prints the date.
    date: str | None = None

    @property
    def tag(self) -> str:
        """Part of every file's name, so that even racing runs cannot mix two recipes."""
        parts = [self.model_fingerprint, self.tokenizer_fingerprint, self.recipe]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:8]

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> Self | None:
        return _read_record(cls, as_path(folder) / MANIFEST)

    def write(self, folder: str | os.PathLike[str]) -> None:
        _write_record(self, as_path(folder) / MANIFEST)


@dataclass(frozen=True)
class Ending:
    """Where the latest run to finish stopped, and whether it had run out of prompts."""

    shards: int
    out_of_prompts: bool


@dataclass(frozen=True)
class Shard:
    sequences: Sequences
    # Of the prompts that it was made from, to notice a source that has changed since.
    prompts_digest: str


class ShardFolder:
    """Shard 0 holds the validation prompts, and the rest the training prompts."""

    def __init__(self, folder: str | os.PathLike[str], manifest: Manifest) -> None:
        self.path, self.manifest = as_path(folder), manifest

    def began(self) -> datetime:
        """The first release recorded no date, but wrote the manifest only at the start."""
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(self.manifest.date or "")
        with explain_failure("read", self.path / MANIFEST):
            return datetime.fromtimestamp((self.path / MANIFEST).stat().mtime)

    def has(self, index: int) -> bool:
        return _exists(self._file(index))

    def read(self, index: int) -> Shard:
        file = self._file(index)
        with explain_failure("read", file):
            data = file.read_bytes()
        try:
            arrays = safetensors.numpy.load(data)
            sequences = Sequences(arrays["tokens"], arrays["is_answer"], arrays["offsets"])
            if arrays["digest"].tobytes().hex() == sequences.digest:
                return Shard(sequences, arrays["prompts_digest"].tobytes().hex())
        except (safetensors.SafetensorError, KeyError):
            pass
        raise SpecformerError(
            f"{file} is cut short or damaged. Copy it again, or delete it and run `specformer "
            "distill` with the corpus's config to make it anew."
        )

    def write(self, index: int, shard: Shard) -> None:
        sequences = shard.sequences
        arrays = {
            "tokens": sequences.tokens,
            "is_answer": sequences.is_answer,
            "offsets": sequences.offsets,
            "digest": np.frombuffer(bytes.fromhex(sequences.digest), np.uint8),
            "prompts_digest": np.frombuffer(bytes.fromhex(shard.prompts_digest), np.uint8),
        }
        data = safetensors.numpy.save(arrays, {"format_version": str(FORMAT_VERSION)})
        write_atomically(self._file(index), data)

    def read_ending(self) -> Ending | None:
        return _read_record(Ending, self._ending_file)

    def write_ending(self, ending: Ending) -> None:
        _write_record(ending, self._ending_file)

    def _file(self, index: int) -> epath.Path:
        return self.path / f"{self.manifest.tag}-{index:05d}.safetensors"

    @property
    def _ending_file(self) -> epath.Path:
        return self.path / f"{self.manifest.tag}-ending.json"


def _exists(file: epath.Path) -> bool:
    with explain_failure("read", file):
        return file.exists()


def _read_record(kind: type[Record], file: epath.Path) -> Record | None:
    if not _exists(file):
        return None
    values = read_json(file)
    if (version := values.pop("format_version", None)) != FORMAT_VERSION:
        raise SpecformerError(
            f"{file} has the format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade specformer-jax, or make the corpus anew in another folder."
        )
    try:
        return pydantic.TypeAdapter(kind).validate_python(values)
    except pydantic.ValidationError:
        raise SpecformerError(
            f"{file} is damaged. Copy it again, or make the corpus anew in another folder."
        ) from None


def _write_record(record: Manifest | Ending, file: epath.Path) -> None:
    values = {"format_version": FORMAT_VERSION, **asdict(record)}
    write_atomically(file, json.dumps(values, indent=2).encode() + b"\n")
