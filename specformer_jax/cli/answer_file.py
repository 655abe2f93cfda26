"""An output file that a later run can finish, however this one ends.

The file holds rows in the input's order. It and its journal only grow while decoding runs, so a
kill can at worst tear a last line.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn

from specformer_jax.cli.journal import (
    IMPLIED,
    holds_answers,
    job_notes,
    job_settings,
    journal_of,
    whole_lines,
)
from specformer_jax.cli.outputs import InOrder, as_row
from specformer_jax.cli.terminal import say
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import explain_failure, write_atomically
from specformer_jax.sampling.params import Sampling

if TYPE_CHECKING:
    from specformer_jax.engine.engine import Engine
    from specformer_jax.engine.sequence import Delta
    from specformer_jax.protocol.request import Request

_ROW_START = b'{"id": '


class AnswerFile(contextlib.AbstractContextManager):
    def __init__(
        self, path: Path, engine: "Engine", sampling: Sampling, uses_line_settings: bool
    ) -> None:
        self.kept = 0  # Rows that an earlier run finished.
        self._path, self._journal_path, self._sampling = path, journal_of(path), sampling
        self._settings = job_settings(engine, sampling)
        self._notes = job_notes(engine, uses_line_settings)
        self._digests: dict[int, str] = {}  # Of the rows that are read but not finished.
        self._furthest: dict[str, Any] = {"index": -1}
        self._files = contextlib.ExitStack()

    def start(self, requests: Iterable["Request"], resume: bool) -> Iterator["Request"]:
        """Returns the requests that are left to do. A refused file is left untouched."""
        requests, resume = self._note_digests(requests), resume and holds_answers(self._path)
        with explain_failure("write", self._path):
            self._output = self._open(self._path)
            self._lock()
            try:
                written, waiting, left = self._recover(requests) if resume else (0, {}, [])
            except (ValueError, LookupError, TypeError):
                self._refuse("it or its journal is damaged, or is not from `specformer decode`")
            self._output.truncate(sum(map(len, whole_lines(self._path))) if resume else 0)
        self._rewrite_journal(waiting)
        with explain_failure("write", self._journal_path):
            self._journal = self._open(self._journal_path)
        self._rows = InOrder(lambda row: _append(self._output, row), written)
        for index, row in waiting.items():
            self._rows.add(index, row)
        self.kept = written + len(waiting)
        return itertools.chain(left, requests)

    def write(self, delta: "Delta") -> None:
        if delta.completion is None:
            return
        row = as_row(delta.completion)
        entry = {"index": delta.index, "input": self._digests.pop(delta.index)}
        self._furthest = max(self._furthest, entry, key=lambda entry: entry["index"])
        must_wait = delta.index > self._rows.awaited
        _append(self._journal, json.dumps({**entry, "row": row} if must_wait else entry) + "\n")
        self._rows.add(delta.index, row)

    def __exit__(self, error_type: object, *details: object) -> None:
        with self._files:
            if error_type is None:
                self._rewrite_journal({})

    def _open(self, path: Path) -> BinaryIO:
        return self._files.enter_context(path.open("ab", buffering=0))

    def _lock(self) -> None:
        try:
            fcntl.flock(self._output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SpecformerError(
                f"Another run is writing {self._path}. Wait for it, or name another file."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.

    def _note_digests(self, requests: Iterable["Request"]) -> Iterator["Request"]:
        digest = hashlib.sha256()
        for request in requests:
            own = request.id, request.sampling.seed, request.limit, list(request.prompt)
            changes = _changes(self._sampling, request.sampling)
            digest.update(json.dumps([*own, changes] if changes else own).encode())
            self._digests[request.index] = digest.hexdigest()[:16]
            yield request

    def _recover(
        self, requests: Iterator["Request"]
    ) -> tuple[int, dict[int, str], list["Request"]]:
        """The number of rows in the file, those that wait, and the unfinished ones among them."""
        written = sum(1 for _ in whole_lines(self._path))
        if not written and not _ROW_START.startswith(_first_bytes(self._path, len(_ROW_START))):
            raise ValueError("Not even the start of a row.")
        waiting, left = self._read_journal(written), []
        rows = map(json.loads, whole_lines(self._path))
        for index in range(max(written, self._furthest["index"] + 1)):
            request, row = next(requests, None), next(rows, None)
            if request is None:
                self._refuse("it was begun with a longer input")
            is_same = row is None or (
                (row["id"], row["prompt_tokens"]) == (request.id, len(request.prompt))
            )
            if not is_same or (
                index == self._furthest["index"] and self._digests[index] != self._furthest["input"]
            ):
                self._refuse("it was begun with another input")
            if row is None and index not in waiting:
                left.append(request)
            else:
                del self._digests[index]
        return written, waiting, left

    def _read_journal(self, written: int) -> dict[int, str]:
        entries = map(json.loads, whole_lines(self._journal_path))
        header = next(entries, None)
        if header is None:
            say(f"Warning: {self._journal_path} is missing, so the settings cannot be checked.")
            return {}
        header = IMPLIED | header
        for name, value in (IMPLIED | self._settings).items():
            if header[name] != value:
                reason = f"it was begun with {name} {header[name]!r}, not {value!r}"
                if name in ("the model", "the chat template") and "commits" in self._notes:
                    reason += (
                        ". If the hub's model has changed since, name the commit of that time "
                        "with --revision"
                    )
                self._refuse(reason)
        waiting = {}
        for entry in entries:
            if "row" in entry and entry["index"] >= written:
                waiting[entry["index"]] = entry["row"]
            if "input" in entry and entry["index"] > self._furthest["index"]:
                self._furthest = {"index": entry["index"], "input": entry["input"]}
        return waiting

    def _rewrite_journal(self, waiting: dict[int, str]) -> None:
        entries = [self._settings | self._notes]
        entries += [self._furthest] if "input" in self._furthest else []
        entries += [{"index": index, "row": row} for index, row in waiting.items()]
        text = "".join(json.dumps(entry) + "\n" for entry in entries)
        write_atomically(self._journal_path, text.encode())

    def _refuse(self, reason: str) -> NoReturn:
        raise SpecformerError(
            f"Cannot resume {self._path}: {reason}. Repeat the first command with --resume, "
            "or start again with --overwrite."
        )


def _changes(job: Sampling, row: Sampling) -> dict[str, object]:
    """What a record sets to some effect, beyond its seed and cap. Filters need a temperature."""
    idle = ("seed", "max_new_tokens", *(() if row.temperature else ("top_k", "top_p", "min_p")))
    changed = ((name, value) for name, value in vars(row).items() if name not in idle)
    return {name: value for name, value in changed if value != getattr(job, name)}


def _append(file: BinaryIO, line: str) -> None:
    data = line.encode()
    with explain_failure("write", file.name):
        while data:
            data = data[file.write(data) :]


def _first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)
