"""Converts a Llama checkpoint to llama.cpp's format, into the user's cache."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from specformer_jax.files.cache import cache_dir
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.weights import weight_table


def gguf_file(model: TargetModel, kind: str) -> Path:
    """`kind` is F16 or Q8_0. The file has no tokenizer: prompts are given as token ids."""
    config = model.config
    if (
        config.layers[0].rope.scaling
        or config.layers[0].qk_norm
        or config.layers[0].qkv_bias
        or config.layers[0].mlp_bias
    ):
        raise SystemExit(f"Only plain Llama models are converted, and {model.name} is not one.")
    path = cache_dir("gguf") / f"{model.fingerprint}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(model, gguf.GGMLQuantizationType[kind], path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return path


def _write(model: TargetModel, kind: gguf.GGMLQuantizationType, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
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


def _tensors(model: TargetModel) -> Iterator[tuple[str, np.ndarray]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.config.layers))
    shapes = {name: shape for w in weight_table(model.config) for name, shape in w.tensors.items()}
    for name, shape in shapes.items():
        tensor = model.checkpoint.read(name, shape, (slice(None),)).astype(np.float32)
        if "q_proj" in name or "k_proj" in name:
            # RoPE pairs a head's two halves in the checkpoint, and neighbours in llama.cpp.
            halves = tensor.reshape(-1, 2, model.config.layers[0].head_dim // 2, shape[1])
            tensor = halves.swapaxes(1, 2).reshape(shape)
        yield names.get_name(name, try_suffixes=(".weight",)), tensor
