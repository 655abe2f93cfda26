"""The flags that say where results go, and answers written there in the input's order."""

import contextlib
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from specformer_jax.cli.flags import flag
from specformer_jax.cli.journal import holds_answers
from specformer_jax.cli.terminal import say, write_stdout
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import explain_failure

if TYPE_CHECKING:
    from specformer_jax.engine.sequence import Completion, Delta, TokenLogprob

STDOUT = "-"
ROW_FIELDS = ("id", "text", "token_ids", "finish_reason", "prompt_tokens", "steps")


@dataclass(frozen=True)
class OutputFlags:
    output: Annotated[
        str | None, flag("FILE", "JSON Lines, or - for stdout. Without it, text goes to stdout.")
    ] = None
    stats: Annotated[str | None, flag("FILE", "Counts and times, as JSON.")] = None
    resume: Annotated[
        bool, typer.Option("--resume", help="Decode only the rows that --output lacks.")
    ] = False
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --output.")] = False

    @property
    def file(self) -> Path | None:
        """The output, if it can be read back: not stdout, a pipe or a device."""
        if self.output is None or self.output == STDOUT:
            return None
        path = local_path(self.output)
        return path.resolve() if path.is_file() or not path.exists() else None

    def check(self, source: str | None, schema: str | None = None) -> None:
        """Refuses now what would fail, or destroy something, after the work is done."""
        with _trial_file(self.output) as output, _trial_file(self.stats) as stats:
            if output and stats and output.samefile(stats):
                raise SpecformerError("--output and --stats are the same file. Name two files.")
            for name in _local_files(source) + _local_files(schema):
                if any(path and path.samefile(name) for path in (output, stats)):
                    raise SpecformerError(
                        f"{name} would be both read and written. Write elsewhere."
                    )
        if self.resume and self.overwrite:
            raise SpecformerError("Give --resume or --overwrite, not both.")
        if self.resume and self.file is None:
            raise SpecformerError("--resume needs the --output file of the run to continue.")
        if self.file and not (self.resume or self.overwrite) and holds_answers(self.file):
            raise SpecformerError(
                f"{self.output} exists. Add --resume to finish it, or --overwrite to replace it."
            )

    def write_stats(self, stats: dict[str, object]) -> None:
        text = json.dumps(stats, indent=2) + "\n"
        if self.stats == STDOUT:
            write_stdout(text)
        elif self.stats is not None:
            path = local_path(self.stats)
            if path.is_file() and path.stat().st_size:
                say(f"Replacing the stats in {self.stats}.")
            with explain_failure("write", path):
                path.write_text(text)


def local_path(name: str) -> Path:
    """As in a shell, a `~` that names no user stays. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


@contextlib.contextmanager
def _trial_file(name: str | None) -> Iterator[Path | None]:
    """Proves that a file can be written, and leaves it as it was. None for what is no file."""
    if name is None or name == STDOUT:
        yield None
        return
    if "://" in name:
        raise SpecformerError(f"Cannot write {name}. Name a local file, and copy it afterwards.")
    path = local_path(name)
    with explain_failure("write", name):
        is_new, is_stream = not path.exists(), path.is_fifo() or path.is_char_device()
        if not is_stream:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab").close()
    try:
        yield None if is_stream else path
    finally:
        if is_new:
            path.resolve().unlink()


def _local_files(source: str | None) -> list[Path]:
    from specformer_jax.datasets.containers.folder import find_files
    from specformer_jax.datasets.reader import names_files

    if source is None or not names_files(source) or source.startswith("gs://"):
        return []
    return [local_path(name) for name in find_files(source)]


def as_row(completion: "Completion") -> str:
    row = {name: getattr(completion, name) for name in ROW_FIELDS}
    if completion.logprobs is not None:
        row["logprobs"] = [
            _as_entry(own) | {"top": list(map(_as_entry, own.top))} for own in completion.logprobs
        ]
    return json.dumps(row) + "\n"


def _as_entry(token: "TokenLogprob") -> dict[str, object]:
    return {"token_id": token.token_id, "token": token.token, "logprob": token.logprob}


class InOrder:
    """Passes on the text of the earliest unfinished row at once, and holds later rows back."""

    def __init__(self, write: Callable[[str], object], first: int = 0) -> None:
        self.awaited = first
        self._write = write
        self._held: dict[int, str] = defaultdict(str)
        self._finished: set[int] = set()

    def add(self, index: int, text: str, is_last: bool = True) -> None:
        self._held[index] += text
        if is_last:
            self._finished.add(index)
        while self.awaited in self._held:
            self._write(self._held.pop(self.awaited))
            if self.awaited in self._finished:
                self._finished.remove(self.awaited)
                self.awaited += 1

    def add_row(self, delta: "Delta") -> None:
        if delta.completion:
            self.add(delta.index, as_row(delta.completion))

    def add_text(self, delta: "Delta") -> None:
        is_last = delta.completion is not None
        # On a terminal a blank line sets answers apart.
        ending = ("\n\n" if sys.stdout.isatty() else "\n") if is_last else ""
        self.add(delta.index, delta.text + ending, is_last)
