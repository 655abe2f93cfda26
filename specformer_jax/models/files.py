"""A model's files, from its name: a folder or a GGUF file, or an adapter and its base."""

import fnmatch
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from specformer_jax.errors import SpecformerError, setting
from specformer_jax.files.cache import writable_cache_dir
from specformer_jax.files.checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    WEIGHT_INDEX,
    WEIGHTS,
    files_matching,
)
from specformer_jax.files.gguf import GgufParts, fetch_gguf, is_gguf_name
from specformer_jax.files.hub import Fetched, fetch, is_hub_name
from specformer_jax.files.hub_errors import MissingRevisionError
from specformer_jax.files.storage import as_path, explain_failure, read_json, write_atomically
from specformer_jax.models.adapter import MERGE_IT, LoraConfig
from specformer_jax.models.checkpoint import Checkpoint, fit_config
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.families.registry import read_model_config
from specformer_jax.models.lora import AdaptedCheckpoint, Lora
from specformer_jax.models.quantization.checkpoint import open_safetensors
from specformer_jax.models.quantization.rounding import (
    RoundedCheckpoint,
    check_quantization,
    rounded_config,
)
from specformer_jax.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from specformer_jax.models.quantization.gguf.checkpoint import GgufCheckpoint

_Found = TypeVar("_Found", Fetched, GgufParts)

_ADAPTERS_OWN = (*TOKENIZER_FILES, "generation_config.json")
_BASE_KEY = f"base_model_name_or_path in its {ADAPTER_CONFIG}"
# Earlier releases of `submit` put an adapter and its base in such a folder, and left its config as
# it was. Their runs and heads still name it.
_EARLIER_UPLOAD = re.compile(r"(^|/)inputs/model-[0-9a-f]{12}/?$")


@dataclass(frozen=True)
class ModelFiles:
    # For a GGUF file, a folder of the small files that were made from it.
    base: Path
    # The config and tokenizer: the base's, with an adapter's own in their place.
    folder: Path
    # Of `folder`, which knows nothing of the adapter's tensors.
    base_config: ModelConfig
    commits: Mapping[str, str]
    lora: Lora | None = None
    gguf: "GgufCheckpoint | None" = None
    # What its matrices are rounded to as they are read.
    quantization: str | None = None

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        return cls(folder, folder, read_model_config(folder), {})

    @property
    def config(self) -> ModelConfig:
        """As far as it is known without the base's weights."""
        size = self.lora.vocab_size if self.lora else self.base_config.vocab_size
        return rounded_config(replace(self.base_config, vocab_size=size), self.quantization)

    @property
    def lora_weights(self) -> int:
        return self.lora.weights_beside if self.lora else 0

    def open(self) -> tuple[Checkpoint, ModelConfig]:
        stored = self.gguf or open_safetensors(self.base, self.base_config.tied)
        adapted = self.lora and AdaptedCheckpoint(stored, self.base_config, self.lora)
        config = adapted.config if adapted else fit_config(self.base_config, stored)
        checkpoint: Checkpoint = adapted or stored
        if self.quantization:
            checkpoint = RoundedCheckpoint(checkpoint, self.quantization)
        return checkpoint, rounded_config(config, self.quantization)


def fetch_model(
    name: str,
    revision: str | None,
    *,
    weights: bool,
    pinned: Mapping[str, str] | None = None,
    tokenizer: str | None = None,
    quantization: str | None = None,
) -> ModelFiles:
    """Without `weights`, it raises all that it can. `pinned` has commits to prefer, by hub name."""
    if quantization is not None:
        check_quantization(quantization)
    fetcher = _Fetcher(weights, pinned or {}, needs_tokenizer=tokenizer is None)
    files = fetcher.model(name, revision)
    if quantization and files.base_config.bits_per_weight:
        raise SpecformerError(
            f"{name} is quantised already, and a second rounding would only harm it. Leave "
            f"{setting('quantization')} out."
        )
    folder = files.folder
    if tokenizer is not None:
        theirs = fetcher.tokenizer(tokenizer)
        own = files.gguf.tokens() if files.gguf else _tokens_if_readable(folder)
        _check_same_tokens(Tokenizer.load(theirs).tokens(), own, tokenizer, name)
        folder = _overlay(theirs, folder, TOKENIZER_FILES)
    return replace(files, folder=folder, commits=fetcher.commits, quantization=quantization)


@dataclass(frozen=True)
class _Fetcher:
    weights: bool
    pinned: Mapping[str, str]
    needs_tokenizer: bool
    commits: dict[str, str] = field(default_factory=dict)

    def model(self, name: str, revision: str | None) -> ModelFiles:
        if is_gguf_name(name):
            return self._gguf(name, revision)
        own = self._folder(name, revision)
        if ADAPTER_CONFIG not in own.files:
            return ModelFiles.in_folder(own.folder)
        settings = LoraConfig.read(name, own.folder, own.files)
        if not self.weights:  # The adapter's tensors decide the vocabulary's size, and may not fit.
            own = self._folder(name, revision, ADAPTER_WEIGHTS)
            settings = LoraConfig.read(name, own.folder, own.files)
        if "config.json" in own.files and own.files & {WEIGHTS, WEIGHT_INDEX}:
            if not _names_itself(name, settings.base_model_name_or_path):
                raise SpecformerError(
                    f"{name} holds both whole weights and an adapter for another base "
                    f"({settings.base_model_name_or_path}). If the adapter is merged into those "
                    f"weights already, remove {ADAPTER_CONFIG}. If it is still to be applied to "
                    f'them, set {_BASE_KEY} to ".".'
                )
            files = ModelFiles.in_folder(own.folder)
        else:
            base = self._base(name, settings)
            folder = _overlay(own.folder, base.folder, _ADAPTERS_OWN)
            ends = read_model_config(folder).end_tokens
            files = replace(
                base, folder=folder, base_config=replace(base.base_config, end_tokens=ends)
            )
        return replace(files, lora=Lora(name, own.folder, settings, files.base_config))

    def tokenizer(self, name: str) -> Path:
        def find_fault(folder: Path) -> str | None:
            return None if files_matching(folder, VOCABULARY_FILES) else "has no tokenizer.json"

        get = partial(fetch, name, what="tokenizer", weights=False, check=find_fault)
        return self._as_pinned(name, None, get).folder

    def _base(self, adapter: str, settings: LoraConfig) -> ModelFiles:
        if not (name := settings.base_model_name_or_path):
            raise SpecformerError(f"The adapter {adapter} names no base model. Set {_BASE_KEY}.")
        revision = settings.revision if is_hub_name(name) else None
        try:
            if is_gguf_name(name):
                return self._gguf(name, revision)
            base = self._folder(name, revision)
            if ADAPTER_CONFIG in base.files:
                raise SpecformerError(f"That is an adapter too. {MERGE_IT}")
            return ModelFiles.in_folder(base.folder)
        except SpecformerError as error:
            raise SpecformerError(
                f"The adapter {adapter} needs the model {name} ({_BASE_KEY}). {error}"
            ) from error

    def _folder(self, name: str, revision: str | None, *also: str) -> Fetched:
        get = partial(fetch, name, what="model", weights=self.weights, also=also)
        return self._as_pinned(name, revision, get)

    def _gguf(self, name: str, revision: str | None) -> ModelFiles:
        from specformer_jax.models.quantization.gguf.model import open_gguf

        parts = self._as_pinned(name, revision, partial(fetch_gguf, name, weights=self.weights))
        checkpoint, folder = open_gguf(parts, with_tokenizer=self.needs_tokenizer)
        config = replace(read_model_config(folder), bits_per_weight=checkpoint.bits_per_weight)
        return ModelFiles(folder, folder, config, {}, gguf=checkpoint)

    def _as_pinned(self, name: str, revision: str | None, get: Callable[..., _Found]) -> _Found:
        commit = self.pinned.get(name) if is_hub_name(name) else None
        try:
            found = get(revision=commit or revision)
        except MissingRevisionError:
            if commit is None:
                raise
            found = get(revision=revision)  # Its history was squashed. The fingerprint will tell.
        if found.commit:
            self.commits[name] = found.commit
        return found


def config_with_base(adapter: Path, base: str) -> Path:
    """A copy of an adapter's config that names another base. "." is the weights beside it."""
    values = read_json(adapter / ADAPTER_CONFIG) | {"base_model_name_or_path": base}
    data = json.dumps(values, indent=2).encode()
    path = writable_cache_dir("adapters") / hashlib.sha256(data).hexdigest()[:32] / ADAPTER_CONFIG
    write_atomically(path, data)
    return path


def _names_itself(name: str, base: str | None) -> bool:
    """peft reads a relative path from the working folder. "." holds wherever the folder moves."""
    if not base:
        return False
    if _EARLIER_UPLOAD.search(name):
        return True
    if Path(base) == Path() or base.rstrip("/") == name.rstrip("/"):
        return True
    return os.path.realpath(as_path(base)) == os.path.realpath(as_path(name))


def _tokens_if_readable(folder: Path) -> Mapping[int, str]:
    try:
        return Tokenizer.load(folder).tokens()
    except SpecformerError:  # That is a reason to name another.
        return {}


def _check_same_tokens(
    given: Mapping[int, str], own: Mapping[int, str], tokenizer: str, model: str
) -> None:
    """A few may differ, since fine-tunes rename the reserved ones."""
    differing = [i for i, token in own.items() if given.get(i, token) != token]
    if 10 * len(differing) > len(own.keys() & given.keys()):
        i = min(differing)
        raise SpecformerError(
            f"The tokenizer {tokenizer} is not that of {model}: token {i} is {given[i]!r} there, "
            f"and {own[i]!r} here. Name the model that this one was made from."
        )


def _overlay(top: Path, base: Path, patterns: tuple[str, ...]) -> Path:
    """The base's small files with those of `top` over them, since transformers reads one folder."""
    own = _read_files(top, patterns)
    if not own:
        return base
    files = _read_files(base, ("config.json", *_ADAPTERS_OWN))
    if any(_matches(name, VOCABULARY_FILES) for name in own):  # Two tokenizers' files must not mix.
        files = {name: data for name, data in files.items() if not _matches(name, TOKENIZER_FILES)}
    elif b'"chat_template"' in own.get("tokenizer_config.json", b""):
        files.pop("chat_template.jinja", None)  # transformers would prefer it.
    files |= own
    digest = hashlib.sha256()
    for name, data in sorted(files.items()):
        digest.update(ascii((name, len(data))).encode() + data)
    folder = writable_cache_dir("adapters") / digest.hexdigest()[:32]
    for name, data in files.items():
        if not (folder / name).is_file() or (folder / name).read_bytes() != data:
            write_atomically(folder / name, data)
    return folder


def _read_files(folder: Path, patterns: tuple[str, ...]) -> dict[str, bytes]:
    with explain_failure("read", folder):
        files = files_matching(folder, patterns)
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
