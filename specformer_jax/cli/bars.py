"""The moving rows at the foot of a terminal. Whatever else goes to stderr appears above them."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, ProgressColumn, SpinnerColumn, Task, TextColumn
from rich.table import Column
from rich.text import Text
from tqdm import tqdm

from specformer_jax.progress import download_bar

# How far back the time left looks. A shard of a corpus can take many minutes.
PACE_SECONDS = 3600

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
        speed_estimate_period=PACE_SECONDS,
        transient=transient,
        redirect_stdout=False,
    )
    _shown.append(bars)
    earlier = download_bar.set(_DownloadNote)
    try:
        with bars:
            yield bars
    finally:
        download_bar.reset(earlier)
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


class _DownloadNote(tqdm):
    """Takes the place of the hub client's bars. The bytes so far become the last row's note."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"file": io.StringIO()})

    def display(self, *_: object, **__: object) -> None:
        # Beside the bytes received, the client counts files, and the bytes that it has written.
        if self.n and self.total and self.unit == "B" and not self.desc.startswith("Reconstruct"):
            with contextlib.suppress(LookupError):  # The row may just have ended.
                note = f"downloaded {decimal(self.n)} of {decimal(self.total)}"
                _shown[0].update(_shown[0].task_ids[-1], note=note)
