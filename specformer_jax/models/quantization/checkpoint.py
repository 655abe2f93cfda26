"""Safetensors in which some modules are quantised. The tensors say which, not the config."""

import contextlib
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import read_json
from specformer_jax.models.checkpoint import (
    EMBEDDING,
    LM_HEAD,
    SafetensorsCheckpoint,
    Shape,
    sums_of_runs,
)
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.quantization.layouts import Module, matrix_shape, read_rows
from specformer_jax.models.quantization.schemes import Scheme, parse_scheme, with_side_file
from specformer_jax.models.weights import weight_table
from specformer_jax.ops.quantized import Quantized

# Only a quantised module has one of these.
_SIGNS = {"qweight", "weight_packed", "weight_scale", "weight_scale_inv"}
_TYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}


class _Tensor(NamedTuple):
    """safetensors cannot hand FP8 to NumPy, so these are mapped by the file's header."""

    path: Path
    start: int
    size: int
    dtype: str
    shape: Shape

    def map_bytes(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.start, (self.size,)))

    def map(self) -> np.ndarray:
        if self.dtype not in _TYPES:
            raise ValueError(f"the type {self.dtype} is not supported")
        return self.map_bytes().view(_TYPES[self.dtype]).reshape(self.shape)


def open_safetensors(folder: Path, is_tied: bool = False) -> SafetensorsCheckpoint:
    """Of a model whose config has been accepted."""
    scheme = parse_scheme(with_side_file(read_json(folder / "config.json"), folder))
    if scheme:
        return QuantizedCheckpoint(folder, scheme)
    checkpoint = SafetensorsCheckpoint(folder)
    if is_tied:
        checkpoint.tie_tables()
    return checkpoint


class QuantizedCheckpoint(SafetensorsCheckpoint):
    """A quantised module answers to the name of the weight that it was made from."""

    def __init__(self, folder: Path, scheme: Scheme) -> None:
        super().__init__(folder)
        self._scheme = scheme
        headers = {path: _read_header(path) for path in {x for x, _ in self._places.values()}}
        self._modules: dict[str, dict[str, _Tensor]] = defaultdict(dict)
        for name, (path, stored) in self._places.items():
            prefix, _, kind = name.rpartition(".")
            self._modules[f"{prefix}.weight"][kind] = headers[path][stored]
        self._quantized = {name for name, module in self._modules.items() if _SIGNS & module.keys()}
        for name in self._quantized:
            # A fault waits until the module is read, which a vision tower never is.
            with contextlib.suppress(SpecformerError), self._open(name) as module:
                self.shapes[name] = matrix_shape(module, scheme)

    def __contains__(self, name: str) -> bool:
        return name in self._quantized or super().__contains__(name)

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> np.ndarray:
        if matrix := self.read_quantized(name, shape, part[0]):
            return matrix.widened()[:, *part[1:]]
        return super().read(name, shape, part)

    def read_quantized(self, name: str, shape: Shape, rows: slice) -> Quantized | None:
        if name not in self._quantized:
            return None
        with self._open(name) as module:
            self._check_shape(name, matrix_shape(module, self._scheme), shape)
            return read_rows(module, self._scheme, shape, rows)

    def with_sizes(self, config: ModelConfig) -> ModelConfig:
        """The config could not tell which modules were left out, or were given more bits."""
        tables = {EMBEDDING, EMBEDDING if config.tied else LM_HEAD}
        has_plain_tables = not tables <= self._quantized
        weights = {
            name: math.prod(shape)
            for weight in weight_table(config)
            for name, shape in weight.tensors.items()
            if weight.is_kernel and not (has_plain_tables and name in tables)
        }
        bits = [self._bits_per_weight(name, count) for name, count in weights.items()]
        mean = float(np.average(bits, weights=list(weights.values())))
        return replace(config, bits_per_weight=mean, has_plain_tables=has_plain_tables)

    def digest(self) -> bytes:
        digest = hashlib.sha256(
            repr((self._scheme.blocks, self._scheme.has_lowered_zeros)).encode()
        )
        for name, module in sorted(self._modules.items()):
            for kind, tensor in sorted(module.items()):
                digest.update(f"{name} {kind} {tensor.dtype} {tensor.shape}".encode())
                digest.update(sums_of_runs(tensor.map_bytes()))
        return digest.digest()

    def _bits_per_weight(self, name: str, count: int) -> float:
        if name not in self._quantized:
            return 16
        module = self._modules[name]
        codes = [module[kind] for kind in ("qweight", "weight_packed", "weight") if kind in module]
        return 8 * sum(tensor.size for tensor in codes) / count + self._scheme.scale_bits

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[Module]:
        """For each read: a mapping that stayed open would count twice in resident memory."""
        try:
            yield {kind: tensor.map() for kind, tensor in self._modules[name].items()}
        except (LookupError, ValueError, TypeError) as error:
            fault = f"it has no {error}" if isinstance(error, KeyError) else error
            raise SpecformerError(
                f"{name.removesuffix('.weight')} in {self._folder} cannot be read as "
                f"{self._scheme.method}: {fault}. Use the weights and the config of one model."
            ) from None


def _read_header(path: Path) -> dict[str, _Tensor]:
    """Of a file that safetensors has checked."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[name] = _Tensor(path, data + start, end - start, entry["dtype"], (*entry["shape"],))
    return tensors
