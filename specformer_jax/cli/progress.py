"""Progress with the time left: bars on a terminal, and occasional lines in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import rich.progress

from specformer_jax.cli.bars import PACE_SECONDS, show_bars
from specformer_jax.cli.terminal import can_show_bars, say
from specformer_jax.progress import Progress

SECONDS_BETWEEN_LINES = 30


@contextlib.contextmanager
def show_progress() -> Iterator[Progress]:
    if can_show_bars():
        with show_bars() as display:
            yield _Bars(display)
    else:
        yield Lines()


class _Bars:
    def __init__(self, display: rich.progress.Progress) -> None:
        self._display = display
        self._rows: dict[str, rich.progress.TaskID] = {}

    def __call__(self, task: str, done: int, total: int | None, note: str = "") -> None:
        self.update(task, done, total, note)

    def update(self, task: str, done: int, total: int | None, note: str) -> str:
        """Returns the position. Work that was resumed counts for nothing in the time left."""
        display = self._display
        if task not in self._rows:
            self._rows[task] = display.add_task(
                task, total=total, completed=done, position="", note=""
            )
        row = self._rows[task]
        shown = next(shown for shown in display.tasks if shown.id == row)
        shown.total = total  # It may be an estimate, and `update` would forget the pace.
        display.update(row, completed=done, note=note)
        position = _position(shown)
        display.update(row, position=position if done or total else "")
        return position


class Lines:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._hidden = _Bars(
            rich.progress.Progress(disable=True, get_time=clock, speed_estimate_period=PACE_SECONDS)
        )
        self._due: dict[str, float] = {}

    def __call__(self, task: str, done: int, total: int | None, note: str = "") -> None:
        now, position = self._clock(), self._hidden.update(task, done, total, note)
        if now >= self._due.get(task, now) or done == total:
            self._due[task] = now + SECONDS_BETWEEN_LINES
            say(f"{task}: {position}  {note}".rstrip())


def _position(task: rich.progress.Task) -> str:
    if task.total is None:
        return f"{task.completed:,}"
    count = f"{task.completed:,}/{task.total:,}"
    if task.completed >= task.total:
        return f"{count} in {timedelta(seconds=round(task.finished_time or 0))}"
    if task.time_remaining is not None:
        return f"{count}, {timedelta(seconds=task.time_remaining)} left"
    return count
