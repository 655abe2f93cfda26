"""An output file that a later run can finish, however this one ends.

The file holds rows in the input's order. It and its journal only grow while decoding runs, so a
kill can at worst tear a last line.
"""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import filelock

from specformer_jax.engine.sequence import Delta
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import explain_failure
from specformer_jax.jobs.journal import JobSettings, journal_of, rewrite_journal, whole_lines
from specformer_jax.jobs.resume import Recovered
from specformer_jax.jobs.rows import InOrder, as_row
from specformer_jax.jobs.tasks import Task


class AnswerFile(contextlib.AbstractContextManager):
    """Entering it keeps other runs out, and changes nothing until `start`."""

    def __init__(self, path: Path, settings: JobSettings) -> None:
        self._path, self._settings = path, settings
        self._digests: dict[int, str] = {}  # Of the tasks that are read but not finished.
        self._has_started = False
        self._files = contextlib.ExitStack()

    def __enter__(self) -> "AnswerFile":
        lock_path = self._path.with_name(f".{self._path.name}.lock")
        try:
            self._files.enter_context(filelock.FileLock(lock_path, timeout=0))
        except filelock.Timeout:
            raise SpecformerError(
                f"Another run is writing {self._path}. Wait for it, or name another file."
            ) from None
        except OSError:
            return self  # Some network file systems have no locks.
        self._files.callback(lock_path.unlink, missing_ok=True)
        return self

    def start(self, tasks: Iterable[tuple[Task, str]], found: Recovered) -> Iterator[Task]:
        """Cuts the file back to what was `found`, and returns the tasks that are left."""
        if not found.may_write:
            return iter(())
        self._entries, output = found.entries, self._open(self._path)
        with explain_failure("write", self._path):
            output.truncate(sum(map(len, itertools.islice(whole_lines(self._path), found.written))))
        rewrite_journal(self._path, self._settings, found.entries)
        self._journal, self._has_started = self._open(journal_of(self._path)), True
        self._rows = InOrder(lambda row: _append(output, row), found.written)
        for index, row in found.entries.waiting.items():
            self._rows.add(index, row)
        return self._note_digests(itertools.chain(found.unfinished, tasks))

    def write(self, delta: Delta) -> None:
        if delta.completion is None:
            return
        row, digest = as_row(delta.completion), self._digests.pop(delta.index)
        self._entries.reach(delta.index, digest)
        entry = {"index": delta.index, "input": digest}
        if delta.index > self._rows.awaited:
            entry["row"] = row
        _append(self._journal, json.dumps(entry) + "\n")
        self._rows.add(delta.index, row)

    def __exit__(self, error_type: object, *details: object) -> None:
        with self._files:
            if error_type is None and self._has_started:
                rewrite_journal(self._path, self._settings, replace(self._entries, waiting={}))

    def _open(self, path: Path) -> BinaryIO:
        with explain_failure("write", path):
            return self._files.enter_context(path.open("ab", buffering=0))

    def _note_digests(self, tasks: Iterable[tuple[Task, str]]) -> Iterator[Task]:
        for task, digest in tasks:
            self._digests[task.request.index] = digest
            yield task


def _append(file: BinaryIO, line: str) -> None:
    data = line.encode()
    with explain_failure("write", file.name):
        while data:
            data = data[file.write(data) :]
