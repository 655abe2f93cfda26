"""A GGUF file's metadata, and where its tensors lie. Nothing of the file stays mapped."""

import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, quant_shape_to_byte_shape
from gguf.gguf_reader import READER_SUPPORTED_VERSIONS, GGUFReader, ReaderField
from jaxtyping import UInt8

from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import explain_failure

CHOOSE_ANOTHER = "Choose another file of the model, such as its Q4_K_M or Q8_0."
_LENGTH, _ARRAY_START = struct.Struct("<Q"), struct.Struct("<IQ")


@dataclass(frozen=True)
class Tensor:
    path: Path
    name: str
    type: GGMLQuantizationType
    # In NumPy's order, which is the reverse of the file's.
    shape: tuple[int, ...]
    offset: int
    size: int

    @property
    def rows(self) -> int:
        """A vector has a row for each entry, and a stack of matrices has those of them all."""
        return math.prod(self.shape[:-1] or self.shape)

    def read(self, start: int, stop: int) -> UInt8[np.ndarray, "rows bytes"]:
        data = np.empty((stop - start, self.size // self.rows), np.uint8)
        with explain_failure("read", self.path), self.path.open("rb") as file:
            file.seek(self.offset + start * data.shape[1])
            if file.readinto(data.data) != data.size:
                raise _damaged(self.path, f"it ends within {self.name}")
        return data


@dataclass(frozen=True)
class GgufFile:
    """One file, or all the parts of a split one."""

    path: Path
    # An array of strings is still in bytes here. `strings` reads it.
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    # Of everything but the tensors' values.
    header_digest: str
    # If not, its parts are only the starts of files that are elsewhere.
    has_weights: bool

    @classmethod
    def open(cls, parts: Sequence[Path], *, has_weights: bool = True) -> Self:
        digest = hashlib.sha256()
        tensors: dict[str, Tensor] = {}
        metadata: dict[str, Any] = {}
        for part in parts:
            header, fields, found = _read_header(part)
            size, end = part.stat().st_size, max((x.offset + x.size for x in found), default=0)
            if has_weights and size < end:
                raise _damaged(part, f"it has {size:,} of {end:,} bytes")
            digest.update(header)
            metadata = fields | metadata
            tensors |= {tensor.name: tensor for tensor in found}
        count = metadata.get("split.count") or 1
        if count != len(parts) or metadata.get("split.tensors.count", len(tensors)) != len(tensors):
            raise SpecformerError(
                f"{parts[0]} belongs to a model in {count} parts, which are not all beside it. "
                f"Put them in one folder, with names that end as in -00001-of-{count:0>5}.gguf."
            )
        return cls(parts[0], metadata, tensors, digest.hexdigest(), has_weights)

    def strings(self, key: str) -> list[str]:
        """An empty array is not written, so a missing one is empty."""
        data, position, strings = self.metadata.get(key, b""), 0, []
        while position < len(data):
            start = position + _LENGTH.size
            position = start + _LENGTH.unpack_from(data, position)[0]
            strings.append(data[start:position].decode())
        return strings


class _Reader(GGUFReader):
    """It takes an array whole. `GGUFReader` spends many seconds on a vocabulary's entries."""

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[np.ndarray], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        kind, count = _ARRAY_START.unpack_from(data, orig_offs)
        start = end = orig_offs + _ARRAY_START.size
        dtype = np.dtype(self.gguf_scalar_to_np[kind] if kind != GGUFValueType.STRING else np.uint8)
        if count * dtype.itemsize > len(data) - start:
            raise ValueError("an array is longer than the file")
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
        else:
            end += count * dtype.itemsize
        types = [GGUFValueType.ARRAY, GGUFValueType(kind)]
        return end - orig_offs, [self.data[start:end].view(dtype)], [0], types

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """Without views of their values, so that the start of a file is enough."""
        self.tensor_fields = fields


def _read_header(path: Path) -> tuple[bytes, dict[str, Any], list[Tensor]]:
    with explain_failure("read", path):
        with path.open("rb") as file:
            start = file.read(8)
        if start == b"version ":
            raise SpecformerError(f"{path} is a Git LFS pointer. Run `git lfs pull` to fetch it.")
        if not start.startswith(b"GGUF"):
            raise _damaged(path, "it does not begin as a GGUF file does")
        if (version := int.from_bytes(start[4:], "little")) not in READER_SUPPORTED_VERSIONS:
            raise _damaged(path, f"it is big-endian, or of the unsupported version {version}")
        try:
            with np.errstate(all="raise"):
                reader = _Reader(path)
            metadata = {key: _value(field) for key, field in reader.fields.items()}
            tensors = [_tensor(path, int(reader.data_offset), x) for x in reader.tensor_fields]
        except (ValueError, LookupError, ArithmeticError, struct.error):
            raise _damaged(path, "its header cannot be read") from None
    end = int(reader.data_offset)
    header = reader.data[:end].tobytes()
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if not (tensor.size and 0 <= tensor.offset - end < reader.alignment):
            raise _damaged(path, f"{tensor.name} is not where it should be")
        end = tensor.offset + tensor.size
    return header, metadata, tensors


def _tensor(path: Path, data_offset: int, field: ReaderField) -> Tensor:
    *_, sizes, [number], [offset] = (part.tolist() for part in field.parts)
    if number not in GGML_QUANT_SIZES:
        raise SpecformerError(
            f"{field.name} in {path} is of the unknown type {number}. {CHOOSE_ANOTHER}"
        )
    kind, shape = GGMLQuantizationType(number), tuple(sizes[::-1])
    size = math.prod(quant_shape_to_byte_shape(shape, kind))
    return Tensor(path, field.name, kind, shape, data_offset + offset, size)


def _value(field: ReaderField) -> Any:
    if field.types[0] == GGUFValueType.ARRAY:
        values = field.parts[-1]
        return values.tobytes() if field.types[1] == GGUFValueType.STRING else np.array(values)
    if field.types[0] == GGUFValueType.FLOAT32:  # 1e-05 again, and not 9.99999974e-06.
        return float(str(field.parts[-1][0]))
    if field.types[0] == GGUFValueType.STRING:  # A description may be in any code page.
        return field.parts[-1].tobytes().decode(errors="replace")
    return field.contents()


def _damaged(path: Path, detail: str) -> SpecformerError:
    return SpecformerError(f"{path} is cut short or damaged ({detail}). Download or copy it again.")
