"""The moving rows at the foot of a terminal. Whatever else goes to stderr appears above them."""

import contextlib
import sys
from collections.abc import Iterator
from typing import IO, cast

from rich.console import Console
from rich.file_proxy import FileProxy
from rich.progress import BarColumn, Progress, ProgressColumn, SpinnerColumn, Task, TextColumn
from rich.table import Column
from rich.text import Text

_shown: list[Progress] = []


@contextlib.contextmanager
def show_bars(transient: bool = False) -> Iterator[Progress]:
    """A terminal has room for one display, so an inner caller gets the outer one's."""
    if _shown:
        yield _shown[0]
        return
    bars = Progress(
        SpinnerColumn("dots" if sys.stderr.encoding.lower() == "utf-8" else "line", "none"),
        TextColumn("{task.description}", markup=False, table_column=Column()),
        BarColumn(bar_width=10),
        _Position(table_column=Column(no_wrap=True)),
        TextColumn("{task.fields[note]}", "dim", markup=False, table_column=Column()),
        console=Console(file=sys.stderr, markup=False, emoji=False, soft_wrap=True),
        refresh_per_second=4,
        transient=transient,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    _shown.append(bars)
    try:
        with bars, contextlib.redirect_stderr(cast(IO[str], _AboveBars(bars))):
            yield bars
    finally:
        _shown.clear()


@contextlib.contextmanager
def show_wait(description: str) -> Iterator[None]:
    """A row for work of unknown length, which leaves no trace."""
    with show_bars(transient=True) as bars:
        row = bars.add_task(description, total=None, position="", note="")
        try:
            yield
        finally:
            bars.remove_task(row)


class _Position(ProgressColumn):
    """A task that has no count to show gives its age."""

    def render(self, task: Task) -> Text:
        return Text(task.fields["position"] or f"{task.elapsed or 0:.0f} s")


class _AboveBars(FileProxy):
    """The hub's client redraws tqdm bars of its own. Their byte count becomes our row's note."""

    def __init__(self, bars: Progress) -> None:
        super().__init__(bars.console, sys.stderr)
        self._bars, self._is_in_line = bars, False

    def write(self, text: str) -> int:
        if text.startswith("\r"):
            counts = text.rpartition("|")[2].partition("[")[0].split()
            if "%|" in text and "B/s" in text and self._bars.task_ids:
                note = f"downloaded {' '.join(counts)}"
                with contextlib.suppress(LookupError):  # The row may just have ended.
                    self._bars.update(self._bars.task_ids[-1], note=note)
        elif self._is_in_line or text.replace("\x1b[A", "").strip("\n"):  # Not a mere move.
            self._is_in_line = not text.endswith("\n")
            super().write(text)
        return len(text)
