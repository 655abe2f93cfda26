"""A model's or head's folder on this machine, whether it is local, in a bucket or on the hub."""

import fnmatch
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from specformer_jax.errors import SpecformerError
from specformer_jax.files.bucket import copy_from_bucket
from specformer_jax.files.checkpoint import find_fault
from specformer_jax.files.gguf_names import has_gguf_suffix, list_models
from specformer_jax.files.snapshots import IGNORED_FILES, Repository
from specformer_jax.files.storage import as_path, explain_failure, is_remote

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "*.tiktoken"]
_ALL_FILES = [*SMALL_FILES, "*.safetensors"]
# A colon names one of the repository's GGUF files.
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*|\w[\w.-]*/\w[\w.-]*:[^:]+", re.ASCII)
# As git has it. The cache makes a path of a revision.
_REVISION = re.compile(r"(?!.*\.\.)\w[\w.+@=-]*(/\w[\w.+@=-]*)*")


@dataclass(frozen=True)
class Fetched:
    folder: Path
    # The names of all the files at the source, fetched or not.
    files: frozenset[str]
    # Only the hub's folders have one.
    commit: str | None = None


def is_hub_name(name: str) -> bool:
    """A local path wins over a repository of the same name."""
    with explain_failure("read", name):
        is_file = has_gguf_suffix(name) and ":" not in name
        return bool(_HUB_NAME.fullmatch(name)) and not (is_file or Path(name).exists())


def fetch_folder(
    name: str, *, what: str, weights: bool = True, revision: str | None = None
) -> Path:
    """The complete local folder for `name`. Messages call it `what`: "model" or "head"."""
    return fetch(name, what=what, weights=weights, revision=revision).folder


def fetch(
    name: str,
    *,
    what: str,
    weights: bool,
    revision: str | None = None,
    also: Sequence[str] = (),
    check: Callable[[Path], str | None] | None = None,
) -> Fetched:
    """`also` names files of weights that are wanted even without the rest.

    `check` says what the folder lacks, if it is not to hold a model or a head.
    """
    check = check or functools.partial(find_fault, weights=weights)
    patterns = _ALL_FILES if weights else [*SMALL_FILES, *also]
    path = as_path(name)
    with explain_failure(f"read the {what}", name):
        if is_hub_name(name):
            return fetch_snapshot(Repository(name, what, patterns, weights, check), revision)
        refuse_revision(name, what, revision)
        if is_remote(path):
            folder, files = copy_from_bucket(str(path), lambda file: _is_wanted(file, patterns))
        elif name and path.is_dir():
            folder, files = Path(path), frozenset(file.name for file in path.iterdir())
        elif path.is_file():
            raise SpecformerError(f"The {what} {name} is a file. Give its folder, {path.parent}.")
        else:
            raise SpecformerError(f"There is no {what} folder at '{name}'. Check the path.")
        fault = check(folder)
    if fault and what == "model" and (ggufs := list_models(files)):
        raise SpecformerError(f"The model {name} {fault}. Did you mean {path / ggufs[0]}?")
    if fault and (folder / what / "config.json").is_file():
        raise SpecformerError(f"The {what} {name} {fault}. Did you mean {path / what}?")
    if fault:
        raise SpecformerError(f"The {what} {name} {fault}. Check the path, or copy it again.")
    return Fetched(folder, files)


def cached_snapshots(name: str) -> list[Path]:
    """The model's complete snapshots in the hub's cache, oldest first, named by their commits."""
    check = functools.partial(find_fault, weights=True)
    return Repository(name, "model", _ALL_FILES, True, check).all_cached()


def refuse_revision(name: str, what: str, revision: str | None) -> None:
    if revision is not None:
        raise SpecformerError(
            f"The {what} {name} is not on the Hugging Face hub, so it has no revision "
            f"{revision}. Leave the revision out, or give a hub name."
        )


def fetch_snapshot(repository: Repository, revision: str | None) -> Fetched:
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise SpecformerError(
            f"The revision is {revision!r}. Give the name of a branch or tag, or a commit's hash."
        )
    name, owner = repository.name, Path(repository.name).parent
    if "/" in name and owner.is_dir() and not repository.cached(revision):
        raise SpecformerError(
            f"There is no {repository.what} folder at '{name}'. Check the path. If it is a hub "
            f"name, run from a folder that has no '{owner}' in it."
        )
    folder = repository.latest(revision)
    return Fetched(folder, repository.files(folder), folder.name)


def _is_wanted(name: str, patterns: Sequence[str]) -> bool:
    def matches(candidates: Sequence[str]) -> bool:
        return any(fnmatch.fnmatch(name, pattern) for pattern in candidates)

    return matches(patterns) and not matches(IGNORED_FILES)
