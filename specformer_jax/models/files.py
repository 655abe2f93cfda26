"""A model's files, from its name: a plain model's folder, or an adapter's and its base's."""

import fnmatch
import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from specformer_jax.errors import SpecformerError
from specformer_jax.files.cache import writable_cache_dir
from specformer_jax.files.checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CHAT_TEMPLATES,
    WEIGHT_INDEX,
    WEIGHTS,
)
from specformer_jax.files.hub import Fetched, fetch, is_hub_name
from specformer_jax.files.hub_errors import MissingRevisionError
from specformer_jax.files.storage import as_path, explain_failure, read_json, write_atomically
from specformer_jax.models.adapter import MERGE_IT, LoraConfig
from specformer_jax.models.checkpoint import Checkpoint, SafetensorsCheckpoint, fit_config
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.families.registry import read_model_config
from specformer_jax.models.lora import AdaptedCheckpoint, Lora

_VOCABULARY = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_TOKENIZER = (
    *_VOCABULARY,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    f"{CHAT_TEMPLATES}/*",
)
_ADAPTERS_OWN = (*_TOKENIZER, "generation_config.json")
# Earlier releases of `submit` put an adapter and its base in such a folder, and left its config as
# it was. Their runs and heads still name it.
_EARLIER_UPLOAD = re.compile(r"(^|/)inputs/model-[0-9a-f]{12}/?$")


@dataclass(frozen=True)
class ModelFiles:
    base: Path
    # The config and tokenizer: the base's, with an adapter's own in their place.
    folder: Path
    # Of `folder`, which knows nothing of the adapter's tensors.
    base_config: ModelConfig
    commits: Mapping[str, str]
    lora: Lora | None = None

    @property
    def config(self) -> ModelConfig:
        """As far as it is known without the base's weights."""
        if self.lora is None:
            return self.base_config
        return replace(self.base_config, vocab_size=self.lora.vocab_size)

    @property
    def lora_weights(self) -> int:
        return self.lora.weights_beside if self.lora else 0

    def open(self) -> tuple[Checkpoint, ModelConfig]:
        checkpoint = SafetensorsCheckpoint(self.base)
        if self.lora is None:
            return checkpoint, fit_config(self.base_config, checkpoint)
        adapted = AdaptedCheckpoint(checkpoint, self.base_config, self.lora)
        return adapted, adapted.config


def fetch_model(
    name: str, revision: str | None, *, weights: bool, pinned: Mapping[str, str] | None = None
) -> ModelFiles:
    """Without `weights`, it raises all that it can. `pinned` has commits to prefer, by hub name."""
    commits = {}

    def get(name: str, what: str, revision: str | None, *also: str) -> Fetched:
        def at(revision: str | None) -> Fetched:
            return fetch(name, what=what, weights=weights, revision=revision, also=also)

        commit = (pinned or {}).get(name) if is_hub_name(name) else None
        try:
            fetched = at(commit or revision)
        except MissingRevisionError:
            if commit is None:
                raise
            fetched = at(revision)  # Its history was squashed. The fingerprint will tell.
        if fetched.commit:
            commits[name] = fetched.commit
        return fetched

    own = get(name, "model", revision)
    if ADAPTER_CONFIG not in own.files:
        return ModelFiles(own.folder, own.folder, read_model_config(own.folder), commits)
    settings = LoraConfig.read(name, own.folder, own.files)
    if not weights:  # The adapter's tensors decide the vocabulary's size, and may not fit.
        own = get(name, "model", revision, ADAPTER_WEIGHTS)
        settings = LoraConfig.read(name, own.folder, own.files)
    base = folder = own.folder
    key = f"base_model_name_or_path in its {ADAPTER_CONFIG}"
    if "config.json" in own.files and own.files & {WEIGHTS, WEIGHT_INDEX}:
        if not _names_itself(name, settings.base_model_name_or_path):
            raise SpecformerError(
                f"{name} holds both whole weights and an adapter for another base "
                f"({settings.base_model_name_or_path}). If the adapter is merged into those "
                f"weights already, remove {ADAPTER_CONFIG}. If it is still to be applied to them, "
                f'set {key} to ".".'
            )
    else:
        if not (base_name := settings.base_model_name_or_path):
            raise SpecformerError(f"The adapter {name} names no base model. Set {key}.")
        try:
            fetched = get(base_name, "model", settings.revision if is_hub_name(base_name) else None)
            if ADAPTER_CONFIG in fetched.files:
                raise SpecformerError(f"That is an adapter too. {MERGE_IT}")
            read_model_config(base := fetched.folder)
        except SpecformerError as error:
            raise SpecformerError(
                f"The adapter {name} needs the model {base_name} ({key}). {error}"
            ) from error
        folder = _overlay(own.folder, base)
    config = read_model_config(folder)
    return ModelFiles(base, folder, config, commits, Lora(name, own.folder, settings, config))


def config_for_weights_beside(adapter: Path) -> Path:
    """A copy of an adapter's config, for a folder that also holds its base's weights."""
    values = read_json(adapter / ADAPTER_CONFIG) | {"base_model_name_or_path": "."}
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


def _overlay(adapter: Path, base: Path) -> Path:
    """The small files that a merged model's folder would have, since transformers reads one."""
    own = _read_files(adapter, _ADAPTERS_OWN)
    if not own:
        return base
    files = _read_files(base, ("config.json", *_ADAPTERS_OWN))
    if any(_matches(name, _VOCABULARY) for name in own):  # Two tokenizers' files must not mix.
        files = {name: data for name, data in files.items() if not _matches(name, _TOKENIZER)}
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
        files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
