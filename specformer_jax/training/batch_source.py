"""Training batches for packs: from the teacher, or from a size-capped cache on disk."""

import contextlib
import hashlib
import itertools
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import PartitionSpec as P

from specformer_jax.drafters.training_batch import TrainingBatch
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import write_atomically
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.mesh import DATA
from specformer_jax.training.packing import Packs
from specformer_jax.training.quantization import Int8Model
from specformer_jax.training.teacher import BATCHES, LIKELY_TOKENS, Teacher, distribute

# Of a training batch's fields, in a cached file.
STORED_NAMES = ("tokens", "first", "is_answer", "taps", "likely_tokens", "likely_log_probs")


class BatchCache:
    """Files are named by their inputs' hash, so runs may share a folder. Any may be deleted."""

    def __init__(self, folder: Path, most_bytes: float) -> None:
        self._folder = folder
        self._room = most_bytes - sum(path.stat().st_size for path in folder.glob("*.safetensors"))

    def get(self, key: str) -> TrainingBatch | None:
        with contextlib.suppress(OSError, KeyError, safetensors.SafetensorError):
            arrays: dict = safetensors.numpy.load_file(self._folder / f"{key}.safetensors")
            batch = TrainingBatch._make(arrays[name] for name in STORED_NAMES)
            # Version 0.1.0 wrote none.
            if "checksum" not in arrays or arrays["checksum"] == _checksum(batch):
                return batch
        return None

    def put(self, key: str, batch: TrainingBatch) -> None:
        arrays = dict(zip(STORED_NAMES, map(np.asarray, batch), strict=True))
        data = safetensors.numpy.save(arrays | {"checksum": _checksum(batch)})
        if len(data) <= self._room:
            self._room -= len(data)
            with contextlib.suppress(SpecformerError):  # Training goes on without it.
                write_atomically(self._folder / f"{key}.safetensors", data)


def _checksum(batch: TrainingBatch) -> np.ndarray:
    return np.array(zlib.crc32(b"".join(x.tobytes() for x in batch)), np.uint32)


class BatchSource:
    def __init__(
        self,
        model: TargetModel,
        aux_layers: tuple[int, ...],
        slice_length: int,
        cache: BatchCache | None = None,
    ) -> None:
        self._model, self._cache = model, cache
        # Rounded whether or not they fit in the cache, so that a hit changes nothing.
        dtype = jnp.bfloat16 if cache else model.compute.dtype
        self._program = Teacher(model.module, model.mesh, aux_layers, dtype, slice_length).program()
        precision = str(model.compute.precision) + " int8" * isinstance(model, Int8Model)
        self._identity = repr((model.fingerprint, precision, aux_layers, LIKELY_TOKENS))

    def __call__(self, packs: Packs) -> TrainingBatch:
        """One batch for each pack, and empty ones to make it even over the devices."""
        mesh = self._model.mesh
        packs = packs.padded_to(mesh.size)
        if self._cache is None:
            return self._teach(packs)
        keys = [self._key(packs.take([row])) for row in range(len(packs.tokens))]
        batches = [self._cache.get(key) for key in keys]
        missing = (row for row, batch in enumerate(batches) if batch is None)
        while rows := list(itertools.islice(missing, mesh.size)):
            taught = jax.device_get(self._teach(packs.take(rows).padded_to(mesh.size)))
            for place, row in enumerate(rows):
                batch = batches[row] = TrainingBatch._make(x[place] for x in taught)
                self._cache.put(keys[row], batch)
        return distribute(jax.tree.map(lambda *xs: np.stack(xs), *batches), mesh, BATCHES)

    def _teach(self, packs: Packs) -> TrainingBatch:
        return self._program(self._model.params, distribute(packs, self._model.mesh, P(DATA)))

    def _key(self, pack: Packs) -> str:
        content = self._identity.encode() + b"".join(x.tobytes() for x in pack)
        return hashlib.sha256(content).hexdigest()[:32]
