"""The files that a path, a folder or a glob stands for."""

import difflib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from specformer_jax.datasets.containers.file import SUFFIXES, format_suffix
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import as_path, explain_failure, is_remote

# What editors, archivers and data set tools leave beside the data.
_NOT_DATA = re.compile(
    r"[._]|~\$|(readme|licen[cs]e)\b|(dataset_infos?|dataset_dict|state)\.json$", re.IGNORECASE
)
_WILDCARD = re.compile(r"[*?[]")


def find_files(source: str) -> list[str]:
    """Names as the user would write them, in one order on every machine: 2 comes before 10."""
    path = as_path(source)
    with explain_failure("read", source):
        if source and path.exists():
            names = list(_walk(source)) if path.is_dir() else [source]
        elif _WILDCARD.search(source):
            names = [name for match in _glob(source) for name in _expand_match(match)]
        else:
            raise SpecformerError(f"There is no file or folder '{source}'. {_advice(source)}")
    if not names:
        raise SpecformerError(
            f"{source} has no prompt files ({', '.join(SUFFIXES)}). Check the path."
        )
    return sorted(set(names), key=_natural_order)


def _walk(folder: str) -> Iterator[str]:
    path = as_path(folder)
    for entry in path.iterdir():
        name = f"{folder.rstrip('/')}/{entry.name}"
        if entry == path or _NOT_DATA.match(entry.name):  # A bucket's folder may list itself.
            continue
        if format_suffix(name) in SUFFIXES and not entry.is_dir():
            yield name
        elif entry.is_dir() and not Path(entry).is_symlink():  # A link may lead in a circle.
            yield from _walk(name)


def _glob(pattern: str) -> list[str]:
    if not is_remote(pattern):
        return glob.glob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207
    folder = _WILDCARD.split(pattern)[0].rpartition("/")[0]
    if "**" in pattern or folder == "gs:/":
        raise SpecformerError(f"{pattern}: give a folder, or a single * below the bucket's name.")
    return [str(match) for match in as_path(folder).glob(pattern[len(folder) + 1 :])]


def _expand_match(match: str) -> list[str]:
    path = as_path(match)
    if path.is_dir():
        return list(_walk(match))
    return [] if _NOT_DATA.match(path.name) and not path.name.startswith("_") else [match]


def _advice(source: str) -> str:
    path = as_path(source)
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    if source and (nearest := difflib.get_close_matches(path.name, siblings, 1, 0.8)):
        return f"Did you mean {nearest[0]}?"
    return "Check the path. A data set is written hf:OWNER/NAME or tfds:NAME."


def _natural_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
