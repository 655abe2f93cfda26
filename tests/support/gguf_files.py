"""Changed copies of GGUF files, read and written by the `gguf` package alone."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType


def rewrite(source, path, *, kind=None, metadata=(), tensors=(), tensors_a_part=0):
    """Returns the file, or its first part. `kind` is the type for each matrix that can have it.

    In `metadata` and `tensors`, None drops an entry. A tensor is its stored data and its type.
    """
    reader = gguf.GGUFReader(source)
    fields = {key: x for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    values = {key: field.contents() for key, field in fields.items()} | dict(metadata)
    architecture = values.pop("general.architecture")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_a_part)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    stored = {x.name: _stored_as(x, kind) for x in reader.tensors} | dict(tensors)
    for name, tensor in stored.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _stored_as(tensor, kind):
    if kind is None or len(tensor.shape) != 2 or tensor.shape[0] % 32:
        return np.array(tensor.data), tensor.tensor_type
    return gguf.quantize(gguf.dequantize(tensor.data, tensor.tensor_type), kind), kind


def tokenizer_metadata(tokens, types, **others):
    """To replace a file's tokenizer. `others` are keys under `tokenizer.ggml`."""
    values = {"tokens": tokens, "token_type": [int(x) for x in types], **others}
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def zeros(*shape):
    return np.zeros(shape, np.float32), Type.F32
