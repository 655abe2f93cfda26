"""A GGUF file as a model: a checkpoint, and a folder of the small files that any other has."""

import contextlib
import json
import struct
from collections.abc import Iterator
from pathlib import Path

from specformer_jax.errors import SpecformerError
from specformer_jax.files.cache import cached_folder
from specformer_jax.files.gguf import GgufParts
from specformer_jax.models.families.registry import parse_model_config
from specformer_jax.models.quantization.gguf.checkpoint import GgufCheckpoint
from specformer_jax.models.quantization.gguf.config import model_config, sampling_defaults
from specformer_jax.models.quantization.gguf.file import GgufFile
from specformer_jax.models.quantization.gguf.tokenizer import end_tokens, tokenizer_files

# Raise it when a file is to give another folder than before.
_FORMAT_VERSION = 3


def open_gguf(parts: GgufParts, *, with_tokenizer: bool) -> tuple[GgufCheckpoint, Path]:
    """It reads no weights, and yet raises all that reading them could."""
    with _explained(parts):
        file = GgufFile.open(parts.paths, has_weights=parts.are_whole)
        raw = model_config(file)
        checkpoint = GgufCheckpoint(file, parse_model_config(raw))

        def small_files() -> dict[str, bytes]:
            ends = end_tokens(file, raw["vocab_size"])
            texts = {
                "config.json": json.dumps(raw | {"eos_token_id": ends}, indent=2),
                "generation_config.json": json.dumps(sampling_defaults(file), indent=2),
                **(tokenizer_files(file) if with_tokenizer else {}),
            }
            return {name: text.encode() for name, text in texts.items()}

        key = json.dumps([_FORMAT_VERSION, file.header_digest, raw, with_tokenizer])
        return checkpoint, cached_folder("gguf", key, small_files)


@contextlib.contextmanager
def _explained(parts: GgufParts) -> Iterator[None]:
    try:
        yield
    except SpecformerError as error:
        if str(parts.paths[0].parent) in str(error):
            raise
        raise SpecformerError(f"{parts.name}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, struct.error) as e:
        problem = f"{e} is missing" if isinstance(e, KeyError) else str(e)
        raise SpecformerError(
            f"{parts.name} is damaged, or holds no whole model: {problem}. Download or convert it "
            "again."
        ) from None
