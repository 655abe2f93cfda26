"""The config of a run that was started with none, kept in its folder for the next start."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from etils import epath

from specformer_jax.distill.corpus_folder import is_started
from specformer_jax.files.settings import read_settings
from specformer_jax.files.storage import as_path, explain_failure, write_atomically
from specformer_jax.files.yaml_writer import dump_yaml
from specformer_jax.training.config import (
    COMMAND_LINE,
    FORMAT_VERSION,
    TrainConfig,
    load_train_config,
    parse_train_config,
)
from specformer_jax.training.hosts import join_other_hosts
from specformer_jax.training.planning.recommended import recommend

log = logging.getLogger(__name__)

NAME = "config.yaml"
HEADER = "# This run's settings. With no --config, specformer reads and rewrites this file."


@dataclass
class SavedConfig:
    config: TrainConfig
    # None: the file has them already, or is not ours to write.
    unsaved: dict[str, Any] | None = None

    @classmethod
    def open(cls, overrides: Sequence[str]) -> "SavedConfig":
        """`overrides` on top of the folder's config, or else of settings chosen now."""
        given = read_settings(None, overrides)
        if not (isinstance(name := given.get("output_dir"), str) and name):
            return cls(load_train_config(None, overrides))  # Which says what is wrong.
        folder = as_path(name)
        with explain_failure("read", folder):
            is_saved = (file := folder / NAME).exists()
            is_ours = not is_saved or HEADER.encode() in file.read_bytes()
            has_begun = (folder / "run.json").exists() or is_started(str(folder / "corpus"))
        if is_saved:
            saved, values = read_settings(file), read_settings(file, overrides)
            if not is_ours or _subject(values) == _subject(saved):
                config = parse_train_config(values, str(file))
                log.info("Using the settings in %s.", file)
                return cls(config, values if is_ours and values != saved else None)
            if values.get("model") == saved.get("model"):  # Another kind of head, on its corpus.
                given = values | {"head": given["head"]}
        elif has_begun:  # From a config file, whose gaps had the released defaults.
            return cls(load_train_config(None, overrides))
        model = parse_train_config(given, COMMAND_LINE).model
        join_other_hosts()
        values = recommend({"format_version": FORMAT_VERSION, "model": model} | given)
        return cls(parse_train_config(values, COMMAND_LINE), values)

    @property
    def file(self) -> epath.Path:
        return as_path(self.config.output_dir) / NAME

    @property
    def unsaved_text(self) -> str:
        if self.unsaved is None:
            return ""
        ordered = {
            key: self.unsaved[key] for key in TrainConfig.model_fields if key in self.unsaved
        }
        return dump_yaml(ordered)

    def save(self) -> None:
        """Call it once the run has accepted them, or a refused change would stay."""
        if self.unsaved is not None and jax.process_index() == 0:
            write_atomically(self.file, f"{HEADER}\n{self.unsaved_text}".encode())
            log.info("Saved the settings in %s.", self.file)
        self.unsaved = None


def _subject(values: dict[str, Any]) -> tuple[object, object]:
    """What the other settings were chosen for."""
    head = values.get("head")
    return values.get("model"), head.get("kind") if isinstance(head, dict) else None
