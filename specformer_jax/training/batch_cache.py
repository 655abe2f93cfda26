"""The target model's hidden states on disk, up to a size."""

import contextlib
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from specformer_jax.distill.recording import HiddenStates
from specformer_jax.drafters.training_batch import TrainingBatch
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import as_path, is_remote, write_atomically
from specformer_jax.training.config import TrainConfig


class BatchCache:
    """Files are named by their inputs' hash, so runs may share a folder. Any may be deleted."""

    def __init__(self, folder: Path, most_bytes: float) -> None:
        self._folder = folder
        self._room = most_bytes - sum(map(_size, folder.glob("*.safetensors")))

    def get(self, key: str) -> TrainingBatch | None:
        arrays = self._read(key, TrainingBatch._fields)
        return TrainingBatch._make(arrays) if arrays else None

    def put(self, key: str, batch: TrainingBatch, sequences: Sequence[str] = ()) -> None:
        """It takes the place of its `sequences`."""
        arrays = {name: np.asarray(array) for name, array in batch._asdict().items()}
        self._write(key, arrays, replaced=[self._path(sequence) for sequence in sequences])

    def get_sequence(self, key: str) -> HiddenStates | None:
        arrays = self._read(key, ["hidden_states"])
        return arrays[0] if arrays else None

    def put_sequence(self, key: str, hidden_states: HiddenStates) -> None:
        self._write(key, {"hidden_states": hidden_states})

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.safetensors"

    def _read(self, key: str, names: Sequence[str]) -> list[np.ndarray] | None:
        with contextlib.suppress(OSError, KeyError, safetensors.SafetensorError):
            stored = safetensors.numpy.load_file(self._path(key))
            arrays = [stored[name] for name in names]
            if stored["checksum"] == _checksum(arrays):
                return arrays
        return None

    def _write(
        self, key: str, arrays: Mapping[str, np.ndarray], replaced: Sequence[Path] = ()
    ) -> None:
        data = safetensors.numpy.save({**arrays, "checksum": _checksum(list(arrays.values()))})
        with contextlib.suppress(SpecformerError, OSError):  # Training goes on without it.
            growth = len(data) - sum(map(_size, replaced))
            if growth <= max(self._room, 0):
                self._room -= growth
                write_atomically(self._path(key), data)
                for path in replaced:
                    path.unlink(missing_ok=True)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # Another run may have deleted it.
        return 0


def _checksum(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(zlib.crc32(b"".join(x.tobytes() for x in arrays)), np.uint32)


def cache_folder(config: TrainConfig) -> Path | None:
    """Only one host with a local folder has any use for it."""
    folder = as_path(config.train.cache_dir or f"{config.output_dir}/cache")
    if not config.train.cache_gb or is_remote(folder) or jax.process_count() > 1:
        return None
    return Path(folder)


def open_cache(config: TrainConfig) -> BatchCache | None:
    folder = cache_folder(config)
    return BatchCache(folder, config.train.cache_gb * 1e9) if folder else None
