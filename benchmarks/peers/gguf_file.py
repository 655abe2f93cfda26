"""Converts a Llama or SmolLM3 checkpoint to llama.cpp's format, into the user's cache."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from specformer_jax.files.cache import cache_dir
from specformer_jax.models.checkpoint import read_merged
from specformer_jax.models.loader import ModelSource
from specformer_jax.models.rope import Rope
from specformer_jax.models.weights import weight_table

GIVEN = "same file"


def kinds_for(model: ModelSource) -> tuple[str, ...]:
    return (GIVEN,) if Path(model.name).is_file() else ("F16", "Q8_0")


def gguf_file(model: ModelSource, kind: str) -> Path:
    """A converted file has no tokenizer: prompts are given as token ids."""
    if Path(model.name).is_file():
        return Path(model.name)
    path = cache_dir("gguf") / f"{model.fingerprint}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(model, gguf.GGMLQuantizationType[kind], path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return path


def _architecture(model: ModelSource) -> str:
    first = model.config.layers[0]
    llama = replace(first.plain(), qk_norm=False, rope=Rope(first.rope.theta))
    without_rope = replace(llama, rope=Rope(first.rope.theta, fraction=0.0))
    for name, pattern in {"llama": [llama], "smollm3": [llama] * 3 + [without_rope]}.items():
        if all(map(operator.eq, model.config.layers, itertools.cycle(pattern))):
            return name
    raise SystemExit(f"Only plain Llama and SmolLM3 models are converted, and not {model.name}.")


def _write(model: ModelSource, kind: gguf.GGMLQuantizationType, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, _architecture(model))
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.layers[0].mlp_width)
    writer.add_block_count(len(config.layers))
    writer.add_head_count(config.layers[0].heads)
    writer.add_head_count_kv(config.layers[0].kv_heads)
    writer.add_key_length(config.layers[0].head_dim)
    writer.add_value_length(config.layers[0].head_dim)
    writer.add_rope_dimension_count(config.layers[0].head_dim)
    writer.add_rope_freq_base(config.layers[0].rope.theta)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    for name, tensor in _tensors(model):
        stored = kind if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(tensor, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(model: ModelSource) -> Iterator[tuple[str, np.ndarray]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.config.layers))
    shapes = {name: shape for w in weight_table(model.config) for name, shape in w.tensors.items()}
    for name, shape in shapes.items():
        tensor = read_merged(model.checkpoint, name, shape, slice(None)).astype(np.float32)
        if "q_proj" in name or "k_proj" in name:
            # RoPE pairs a head's two halves in the checkpoint, and neighbours in llama.cpp.
            halves = tensor.reshape(-1, 2, model.config.layers[0].head_dim // 2, shape[1])
            tensor = halves.swapaxes(1, 2).reshape(shape)
        yield names.get_name(name, try_suffixes=(".weight",)), tensor
