"""Where a model's tensors come from: safetensors files, or a random generator."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt8
from numpy.lib.stride_tricks import sliding_window_view
from safetensors import SafetensorError, safe_open

from specformer_jax.errors import SpecformerError
from specformer_jax.files.checkpoint import WEIGHTS, indexed_files
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.expert_layouts import ExpertView, common_name, expert_views
from specformer_jax.ops.quantized import Quantized
from specformer_jax.platform.host_arrays import aligned_empty

Shape = tuple[int, ...]
EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
FLOAT_TYPES = ("BF16", "F16", "F32")
WEIGHTS_PER_READ = 2**20


class Factors(NamedTuple):
    """A LoRA's update `b @ a` of one matrix, in float32. Its scale is in `b`."""

    a: Float[np.ndarray, "rank in"]
    b: Float[np.ndarray, "out rank"]


class Checkpoint(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> np.ndarray:
        """A part of the tensor `name`, which must have `shape`, in its stored type.

        That of a quantised tensor is widened to float32.
        """

    def read_quantized(self, name: str, shape: Shape, rows: slice) -> Quantized | None:
        """Rows of the matrix `name`, if it is stored in a quantised format that stays packed."""
        return None

    def factors(self, name: str) -> Factors | None:
        """What a LoRA adds to the matrix `name`, which `read` leaves out."""
        return None

    def has_changed(self) -> bool:
        """Whether its files are known to have been rewritten or removed since it was opened."""
        return False


class StoredCheckpoint(Checkpoint):
    """One that is read from files, which state each tensor's shape."""

    shapes: dict[str, Shape]

    def digest(self) -> bytes | None:
        """Of its quantised weights as they are stored, if that is quicker than unpacking them."""
        return None

    def with_sizes(self, config: ModelConfig) -> ModelConfig:
        """With what only the tensors say of the size of its weights."""
        return config


def sums_of_runs(data: UInt8[np.ndarray, " bytes"]) -> bytes:
    """For a digest of every byte. Hashing them all would be slow."""
    runs, rest = np.split(data, [len(data) // 4096 * 4096])
    return runs.view("<u8").reshape(-1, 512).sum(axis=1).tobytes() + rest.tobytes()


def read_merged(checkpoint: Checkpoint, name: str, shape: Shape, rows: slice) -> np.ndarray:
    """Rows of a tensor with its factors added in, if it has any, and then in float32."""
    values = checkpoint.read(name, shape, (rows,))
    if factors := checkpoint.factors(name):
        return values.astype(np.float32) + factors.b[rows] @ factors.a
    return values


class SafetensorsCheckpoint(StoredCheckpoint):
    def __init__(self, folder: Path, files: Sequence[Path] = ()) -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, Shape] = {}
        self._stamps = {path: _stamp(path) for path in files or _weight_files(folder)}
        for path in self._stamps:
            try:
                with safe_open(path, "numpy") as file:
                    for stored in file.offset_keys():
                        name = table_name(stored)
                        self._places[name] = path, stored
                        self.shapes[name] = tuple(file.get_slice(stored).get_shape())
            except (SafetensorError, OSError) as error:
                raise SpecformerError(
                    f"{path} is missing, cut short or damaged ({error}). Download or copy it again."
                ) from None
        self._experts: dict[str, ExpertView] = {}
        for name, shape in self.shapes.items():
            self._experts |= expert_views(name, shape)

    def __contains__(self, name: str) -> bool:
        return name in self._places or name in self._experts

    def has_changed(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())

    def tie_tables(self) -> None:
        """`safetensors.torch.save_model` keeps a tied table under the LM head's name alone."""
        if EMBEDDING not in self and LM_HEAD in self:
            self._places[EMBEDDING] = self._places.pop(LM_HEAD)
            self.shapes[EMBEDDING] = self.shapes.pop(LM_HEAD)

    def stored_name(self, name: str) -> str:
        return self._places[name][1]

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> np.ndarray:
        if name not in self:
            raise SpecformerError(
                f"The weights in {self._folder} lack {name}, which config.json calls for. "
                "Use the weights and the config of one model."
            )
        if view := self._experts.get(name):
            self._check_shape(f"Each expert of {view.fused}", view.shape, shape)
            return self.read(view.fused, self.shapes[view.fused], view.within_fused(part))[0]
        # Opened for each read: a mapping that stayed open would count twice in resident memory.
        path, stored = self._places[name]
        with safe_open(path, "numpy") as file:
            tensor = file.get_slice(stored)
            if tensor.get_dtype() not in FLOAT_TYPES:
                raise SpecformerError(
                    f"{name} in {self._folder} is stored as {tensor.get_dtype()}, but has no "
                    "scales, or config.json does not say how it is quantised. Use the weights and "
                    "the config of one model."
                )
            self._check_shape(name, tuple(tensor.get_shape()), shape)
            return _read_in_blocks(tensor, shape, part)

    def read_integers(self, name: str, shape: Shape) -> Int[np.ndarray, "..."]:
        """A whole tensor of indices."""
        self._check_shape(name, self.shapes.get(name, ()), shape)
        path, stored = self._places[name]
        with safe_open(path, "numpy") as file:
            return file.get_tensor(stored).astype(np.int32)

    def _check_shape(self, name: str, found: Shape, wanted: Shape) -> None:
        if found != wanted:
            raise SpecformerError(
                f"{name} in {self._folder} has the shape {list(found)}, and config.json "
                f"calls for {list(wanted)}. Use the weights and the config of one model."
            )


def _read_in_blocks(tensor: Any, shape: Shape, part: tuple[slice, ...]) -> np.ndarray:
    """A large tensor goes into an aligned array, through blocks that reuse their memory.

    Read whole, it would get new small pages, whose faults cost more than the extra copy.
    """
    if math.prod(shape) <= WEIGHTS_PER_READ:
        return tensor[part]
    rows, step = range(shape[0])[part[0]], max(WEIGHTS_PER_READ // math.prod(shape[1:]), 1)
    if len(rows) <= step:
        return tensor[part]
    first = tensor[rows.start : rows.start + 1, *part[1:]]
    whole = aligned_empty((len(rows), *first.shape[1:]), first.dtype)
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        whole[start : start + step] = tensor[block.start : block.stop, *part[1:]]
    return whole


@dataclass(frozen=True)
class UpdatedCheckpoint(Checkpoint):
    """Tensors in memory, which stand before those of the same name in `base`."""

    base: Checkpoint
    tensors: dict[str, np.ndarray]

    @classmethod
    def over(cls, checkpoint: Checkpoint, tensors: dict[str, np.ndarray]) -> Self:
        if isinstance(checkpoint, UpdatedCheckpoint):
            return cls(checkpoint.base, checkpoint.tensors | tensors)
        return cls(checkpoint, tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.base

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> np.ndarray:
        if (tensor := self.tensors.get(name)) is not None:
            if tensor.shape != shape:
                raise SpecformerError(
                    f"{name} has the shape {list(tensor.shape)}. Give it as {list(shape)}."
                )
            return tensor[part]
        if self.base.has_changed():
            raise SpecformerError(
                f"{name} must be read again from the model's files, but they have changed since "
                "the engine was loaded. Give update_weights all the weights, or load it again."
            )
        return self.base.read(name, shape, part)

    def factors(self, name: str) -> Factors | None:
        return self.base.factors(name)


def table_name(stored: str) -> str:
    """As in `weight_table`. A multimodal model nests its text model, before or after `model.`."""
    return common_name(stored.replace("language_model.", "", 1))


def _stamp(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def fit_config(config: ModelConfig, checkpoint: StoredCheckpoint) -> ModelConfig:
    """The weights win over the config. transformers too prefers a stored LM head to a tied one."""
    shape = checkpoint.shapes.get(EMBEDDING, ())
    is_narrow = checkpoint.read(EMBEDDING, shape, (slice(0, 1),)).dtype == jnp.bfloat16
    tied = config.tied and LM_HEAD not in checkpoint
    return checkpoint.with_sizes(replace(config, tied=tied, stored_in_bfloat16=is_narrow))


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if files := indexed_files(folder):
        return files
    raise SpecformerError(
        f"{folder} has no model.safetensors. Pickled weights (.bin) are never loaded: "
        "save the model as safetensors."
    )


class RandomCheckpoint(Checkpoint):
    """bfloat16 weights of any size, for timing. Each tensor repeats one pool of random numbers."""

    POOL = 1_000_003  # A prime, so that no two rows of a matrix are equal.

    def __init__(self) -> None:
        self._pool = np.random.default_rng(0).normal(0, 0.02, self.POOL).astype(jnp.bfloat16)

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> np.ndarray:
        if "norm" in name:
            return np.ones(shape, jnp.bfloat16)[part]
        # Each row is a window on the pool, so only the part that is asked for takes memory.
        width = math.prod(shape[1:])
        windows = sliding_window_view(np.resize(self._pool, self.POOL + width), width)
        starts = (np.arange(shape[0])[part[0]] * width - zlib.crc32(name.encode())) % self.POOL
        return windows.reshape(-1, *shape[1:])[:, *part[1:]][starts]
