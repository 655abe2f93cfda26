"""The user's cache. Everything in it can be made again."""

import contextlib
import hashlib
import os
from pathlib import Path

from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import write_atomically


def cache_dir(name: str) -> Path:
    """The folder for one kind of cached thing, which may not exist yet."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "specformer")
    return Path(os.environ.get("SPECFORMER_CACHE") or usual, name).expanduser()


def read_cached(path: Path) -> bytes | None:
    """What `write_cached` wrote, or None if that is missing or damaged."""
    try:
        checksum, _, data = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return data if checksum == _checksum(data) else None


def write_cached(path: Path, data: bytes) -> None:
    with contextlib.suppress(SpecformerError):  # Without it the next start is only slower.
        write_atomically(path, _checksum(data) + b"\n" + data)


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
