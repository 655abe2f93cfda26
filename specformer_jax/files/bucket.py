"""A copy on this machine of a folder in a bucket."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from specformer_jax.errors import SpecformerError
from specformer_jax.files.cache import writable_cache_dir
from specformer_jax.files.checkpoint import CHAT_TEMPLATES
from specformer_jax.files.storage import as_path, explain_failure, read_json, write_atomically


def copy_from_bucket(url: str, is_wanted: Callable[[str], bool]) -> tuple[Path, frozenset[str]]:
    """Fetches only the files that changed. Returns the copy, and every name in the bucket's."""
    from filelock import FileLock

    source = as_path(url)
    if not source.is_dir():
        raise FileNotFoundError(url)
    files = {file.name: file for file in source.iterdir()}
    if CHAT_TEMPLATES in files:
        files |= {f"{CHAT_TEMPLATES}/{file.name}": file for file in files[CHAT_TEMPLATES].iterdir()}
    stats = {name: file.stat() for name, file in files.items() if is_wanted(name)}
    stamps = {name: [stat.length, stat.mtime] for name, stat in stats.items()}
    folder = writable_cache_dir("buckets") / hashlib.sha256(os.fsencode(url)).hexdigest()[:32]
    with explain_failure("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        copied = _read_receipt(folder)
        for name, stamp in stamps.items():
            if copied.get(name) != [*stamp, *_local_stamp(folder / name)]:
                with files[name].open("rb") as remote, (folder / ".partial").open("wb") as local:
                    shutil.copyfileobj(remote, local, 16 * 2**20)
                (folder / name).parent.mkdir(exist_ok=True)
                copy = (folder / ".partial").replace(folder / name)
                copied[name] = [*stamp, *_local_stamp(copy)]
        for kept in folder.rglob("*"):
            if kept.is_file() and str(kept.relative_to(folder)) not in files:
                kept.unlink()
        with contextlib.suppress(SpecformerError):  # Without it the next start is only slower.
            write_atomically(f"{folder}.json", json.dumps(copied).encode())
    return folder, frozenset(files)


def _local_stamp(file: Path) -> list[int]:
    """Shows a copy that was cut or changed since, without reading gigabytes at each start."""
    return [file.stat().st_size, file.stat().st_mtime_ns] if file.exists() else [-1]


def _read_receipt(folder: Path) -> dict[str, Any]:
    """The size and time that each file had, in the bucket and here, when it was copied."""
    try:
        return read_json(f"{folder}.json")
    except SpecformerError:
        return {}
