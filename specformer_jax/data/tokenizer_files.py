"""A model's tokenizer as transformers resolves it, cached so that only the first start pays.

Reading `tokenizer.json` directly is not the same: transformers rebuilds parts of the pipeline
from the tokenizer's class, and for SmolLM2 that changes how digits are split.
"""

import dataclasses
import hashlib
import importlib.metadata
import json
import os
from pathlib import Path

import tokenizers

from specformer_jax.errors import SpecformerError
from specformer_jax.files.cache import cache_dir, read_cached, write_cached
from specformer_jax.files.storage import explain_failure

_FORMAT_VERSION = 2
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_OTHER_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
)


@dataclasses.dataclass(frozen=True)
class Description:
    """What transformers knows of a tokenizer beyond its back end."""

    template: str | None = None
    special_tokens: dict[str, str] = dataclasses.field(default_factory=dict)
    split_special_tokens: bool = False
    vocabulary_digest: str = ""
    # Some models have a second template, for conversations with tools.
    tool_template: str | None = None


def read_tokenizer(folder: Path) -> tuple[tokenizers.Tokenizer | None, Description]:
    """The back end, or None if the folder has no tokenizer, and its description."""
    if not _files(folder, _VOCABULARY_FILES):
        return None, Description()
    cached = cache_dir("tokenizers") / f"v{_FORMAT_VERSION}-{_cache_key(folder)}"
    if (packed := read_cached(cached)) is None:
        packed = _resolve_with_transformers(folder)
        write_cached(cached, packed)
    return _unpack(packed)


def _files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())


def _cache_key(folder: Path) -> str:
    digest = hashlib.sha256(importlib.metadata.version("transformers").encode())
    digest.update(tokenizers.__version__.encode())
    for file in _files(folder, _VOCABULARY_FILES + _OTHER_FILES):
        with explain_failure("read", file):
            content = file.read_bytes()
        digest.update(f"{file.name}:{len(content)}:".encode() + content)
    return digest.hexdigest()[:32]


def _unpack(packed: bytes) -> tuple[tokenizers.Tokenizer, Description]:
    first_line, _, rest = packed.partition(b"\n")
    description = Description(**json.loads(first_line))
    backend = tokenizers.Tokenizer.from_buffer(rest)
    backend.encode_special_tokens = description.split_special_tokens
    backend.no_truncation()  # Some tokenizer.json files ask for these.
    backend.no_padding()
    return backend, description


def _resolve_with_transformers(folder: Path) -> bytes:
    """Two lines of JSON: the description, then the back end."""
    # Otherwise the import announces that PyTorch is absent.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # Each tokenizer class fails in its own way.
        reason = " ".join(str(error).split())[:300]
        raise SpecformerError(
            f"Cannot load the tokenizer in {folder} ({reason}). It needs a whole tokenizer.json "
            "and no code of its own. If its files are damaged, download them again."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    template = tokenizer.chat_template
    templates = template if isinstance(template, dict) else {"default": template}
    vocabulary = sorted(backend.get_vocab().items())
    description = Description(
        template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        special_tokens=dict(tokenizer.special_tokens_map),
        split_special_tokens=bool(tokenizer.split_special_tokens),
        vocabulary_digest=hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest(),
    )
    return f"{json.dumps(dataclasses.asdict(description))}\n{backend.to_str()}".encode()
