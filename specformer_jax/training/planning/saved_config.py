"""A run's config with its defaults chosen, which its folder keeps for the next start.

They depend on the devices, the free disk and the corpus, so choosing again could change the run.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import jax
from etils import epath

from specformer_jax.distill.corpus_folder import is_started
from specformer_jax.errors import SpecformerError
from specformer_jax.files.settings import merge, read_settings
from specformer_jax.files.storage import as_path, explain_failure, write_atomically
from specformer_jax.files.yaml_writer import dump_yaml
from specformer_jax.models.loader import DEFAULT_MODEL
from specformer_jax.training.config import (
    COMMAND_LINE,
    FORMAT_VERSION,
    TrainConfig,
    parse_train_config,
)
from specformer_jax.training.hosts import join_other_hosts
from specformer_jax.training.planning.recommended import Values, recommend

log = logging.getLogger(__name__)

NAME, DEFAULTS_NAME = "config.yaml", "defaults.yaml"
HEADERS = {
    NAME: "# This run's settings. With no --config, specformer reads and rewrites this file.",
    DEFAULTS_NAME: "# What specformer chose for the keys that this run's config leaves out.",
}


@dataclass
class SavedConfig:
    config: TrainConfig
    # None: the file has them already, or is not ours to write.
    unsaved: Values | None = None
    name: str = NAME

    @classmethod
    def open(cls, overrides: Sequence[str], file: str | None = None) -> "SavedConfig":
        """`overrides` on top of `file`, or else of the folder's config if it has one."""
        given = read_settings(file, overrides)
        if file is not None:
            return cls._of_users_file(given, file)
        if not (isinstance(name := given.get("output_dir"), str) and name):
            return cls(parse_train_config(given, COMMAND_LINE))  # Which says what is wrong.
        folder = as_path(name)
        with explain_failure("read", folder):
            is_saved = (own := folder / NAME).exists()
            if is_saved and not _is_ours(own):
                log.info("Using the settings in %s.", own)
                return cls._of_users_file(read_settings(own, overrides), str(own))
            has_begun = (folder / "run.json").exists() or is_started(str(folder / "corpus"))
        if is_saved:
            saved, values = read_settings(own), read_settings(own, overrides)
            if _subject(values) == _subject(saved):
                log.info("Using the settings in %s.", own)
                values = _completed(values, str(own))
                return cls(
                    parse_train_config(values, str(own)), None if values == saved else values
                )
            if values.get("model") == saved.get("model"):  # Another kind of head, on its corpus.
                given = values | {"format_version": FORMAT_VERSION, "head": given["head"]}
        elif has_begun:  # From a config file that is not given now.
            return cls(parse_train_config(given, COMMAND_LINE))
        implied = {"format_version": FORMAT_VERSION, "model": DEFAULT_MODEL}
        values = _completed(implied | given, COMMAND_LINE)
        return cls(parse_train_config(values, COMMAND_LINE), values)

    @classmethod
    def _of_users_file(cls, given: Values, origin: str) -> "SavedConfig":
        """Only the defaults are saved, so that a key which is taken out of the file is gone."""
        config = parse_train_config(given, origin)
        if not config.chooses_defaults:
            return cls(config)
        file = as_path(config.output_dir) / DEFAULTS_NAME
        with explain_failure("read", file):
            is_saved = file.exists()
            if is_saved and not _is_ours(file):
                raise SpecformerError(
                    f"The run keeps its defaults in {file}, which is another file now. Move that, "
                    "or set another output_dir."
                )
        saved = read_settings(file) if is_saved else {}
        subject = {"model": config.model, "head": {"kind": config.head.kind}}
        kept = dict(saved) if saved.get("model") == config.model else {}
        if _subject(kept) != _subject(subject):
            kept.pop("head", None)
        values = _completed(merge(kept, given), origin)
        chosen = merge(_without(values, given), subject)
        unsaved = None if chosen == saved else chosen
        return cls(parse_train_config(values, origin), unsaved, DEFAULTS_NAME)

    @property
    def file(self) -> epath.Path:
        return as_path(self.config.output_dir) / self.name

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
            write_atomically(self.file, f"{HEADERS[self.name]}\n{self.unsaved_text}".encode())
            log.info("Saved the settings in %s.", self.file)
        self.unsaved = None


def _completed(values: Values, origin: str) -> Values:
    if not parse_train_config(values, origin).chooses_defaults:
        return values
    join_other_hosts()
    return recommend(values)


def _is_ours(file: epath.Path) -> bool:
    return HEADERS[file.name].encode() in file.read_bytes()


def _without(values: Values, given: Values) -> Values:
    """The keys of `values`, and of its sections, that `given` does not set."""
    rest = {key: value for key, value in values.items() if key not in given}
    for name in ("data", "head", "train", "template_options"):
        if name in given and values.get(name):
            rest[name] = {k: x for k, x in values[name].items() if k not in (given[name] or {})}
    return {key: value for key, value in rest.items() if value != {}}


def _subject(values: Values) -> tuple[object, object]:
    """What the other settings were chosen for."""
    head = values.get("head")
    return values.get("model"), head.get("kind") if isinstance(head, dict) else None
