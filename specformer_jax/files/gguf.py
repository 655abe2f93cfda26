"""A GGUF model's files on this machine, whether it is local, in a bucket or on the hub."""

import glob
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from specformer_jax.errors import SpecformerError
from specformer_jax.files.bucket import copy_from_bucket
from specformer_jax.files.cache import cached_folder
from specformer_jax.files.gguf_names import all_parts, find_tagged, has_gguf_suffix, list_tags
from specformer_jax.files.hub import fetch_snapshot, is_hub_name, refuse_revision
from specformer_jax.files.hub_errors import explain_hub_failure
from specformer_jax.files.snapshots import Repository
from specformer_jax.files.storage import as_path, explain_failure, is_remote

# Twice the largest header known, which is Gemma's. Only the first part has the vocabulary.
_HEADER_BYTES, _LATER_HEADER_BYTES = 2**25, 2**20


@dataclass(frozen=True)
class GgufParts:
    name: str
    paths: Sequence[Path]
    # If not, each is only the start of its file, which holds the header.
    are_whole: bool = True
    # Only the hub's files have one.
    commit: str | None = None


def is_gguf_name(name: str) -> bool:
    """A local file may have any name, as those of Ollama do."""
    with explain_failure("read the model", name):
        if is_remote(path := as_path(name)) or not path.exists():
            return has_gguf_suffix(name) or (":" in name and is_hub_name(name))
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return has_gguf_suffix(name) or file.read(4) == b"GGUF"


def fetch_gguf(name: str, *, weights: bool, revision: str | None = None) -> GgufParts:
    """Without `weights`, it downloads no more than the headers."""
    with explain_failure("read the model", name):
        if is_hub_name(name):
            return _from_hub(name, weights, revision)
        refuse_revision(name, "model", revision)
        parts = [as_path(part) for part in all_parts(name)]
        if missing := next((part for part in parts if not part.is_file()), None):
            fix = "Check the path" if len(parts) == 1 else "Put all its parts in one folder"
            raise SpecformerError(f"There is no GGUF file at '{missing}'. {fix}.")
        if not is_remote(parts[0]):
            return GgufParts(name, [Path(part) for part in parts])
        files = {part.name: part for part in parts}
        if weights:
            folder, _ = copy_from_bucket(str(parts[0].parent), files.__contains__)
            return GgufParts(name, [folder / file for file in files])

        def read(file: str, size: int) -> bytes:
            with files[file].open("rb") as stream:
                return bytes(stream.read(size))

        stamps = [(str(part), part.stat().length, part.stat().mtime) for part in parts]
        return GgufParts(name, _headers(ascii(stamps), [*files], read), are_whole=False)


def _from_hub(name: str, weights: bool, revision: str | None) -> GgufParts:
    repository, _, tag = name.partition(":")
    listing = fetch_snapshot(Repository(repository, "model", [], False, lambda _: None), revision)
    files = _choose_parts(repository, listing.files, tag)

    def find_fault(folder: Path) -> str | None:
        return next((f"lacks {file}" for file in files if not (folder / file).is_file()), None)

    def read(file: str, size: int) -> bytes:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        url = hf_hub_url(repository, file, revision=listing.commit)
        headers = build_hf_headers(headers={"Range": f"bytes=0-{size - 1}"})
        with (
            explain_hub_failure(repository, "model", revision),
            get_session().stream("GET", url, headers=headers, timeout=60) as response,
        ):
            hf_raise_for_status(response)
            return next(response.iter_bytes(size), b"")

    chosen = Repository(repository, "GGUF model", [*map(glob.escape, files)], True, find_fault)
    if weights:
        folder = chosen.latest(revision)
    elif (cached := chosen.cached(revision)) is None:
        headers = _headers(ascii((repository, listing.commit, files)), files, read)
        return GgufParts(name, headers, are_whole=False, commit=listing.commit)
    else:
        folder = cached
    return GgufParts(name, [folder / file for file in files], commit=folder.name)


def _choose_parts(repository: str, files: frozenset[str], tag: str) -> list[str]:
    if len(found := find_tagged(files, tag)) > 1:
        raise SpecformerError(
            f"{repository} has several files of {tag}: {', '.join(found)}. Name one, as in "
            f"{repository}:{found[0]}."
        )
    if not found:
        tags = ", ".join(list_tags(files))
        fix = f"Choose one of these: {tags}" if tags else "It has none at all: leave the tag out"
        raise SpecformerError(f"{repository} has no GGUF file of {tag}. {fix}.")
    parts = all_parts(found[0])
    if missing := sorted(set(parts) - files):
        raise SpecformerError(f"{repository} lacks the part {missing[0]}. Choose another file.")
    return parts


def _headers(key: str, files: Sequence[str], read: Callable[[str, int], bytes]) -> list[Path]:
    sizes = dict.fromkeys(files, _LATER_HEADER_BYTES) | {files[0]: _HEADER_BYTES}
    # Without its folders, a name from the hub cannot lead out of the cache.
    folder = cached_folder(
        "gguf-headers", key, lambda: {Path(x).name: read(x, size) for x, size in sizes.items()}
    )
    return [folder / Path(file).name for file in files]
