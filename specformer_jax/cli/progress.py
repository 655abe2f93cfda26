"""Progress with the time left: bars on a terminal, and occasional lines in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import rich.progress

from specformer_jax.cli.bars import show_bars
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


class _Start:
    """Where a task stood when we first heard of it.

    Resumed work says nothing about the pace, and neither does the time before the count moves.
    """

    def __init__(self, now: float, done: int) -> None:
        self._began = self._still_at = now
        self._done = done

    def describe(self, now: float, done: int, total: int | None) -> str:
        if total is None:
            return f"{done:,}"
        if done <= self._done:
            self._still_at = now
            return f"{done:,}/{total:,}"
        if done >= total:
            return f"{done:,}/{total:,} in {timedelta(seconds=round(now - self._began))}"
        left = (now - self._still_at) / (done - self._done) * (total - done)
        return f"{done:,}/{total:,}, {timedelta(seconds=round(left))} left"


class Lines:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._starts: dict[str, _Start] = {}
        self._due: dict[str, float] = {}

    def __call__(self, task: str, done: int, total: int | None, note: str = "") -> None:
        now = self._clock()
        position = self._starts.setdefault(task, _Start(now, done)).describe(now, done, total)
        if now >= self._due.get(task, now) or done == total:
            self._due[task] = now + SECONDS_BETWEEN_LINES
            say(f"{task}: {position}  {note}".rstrip())


class _Bars:
    def __init__(self, display: rich.progress.Progress) -> None:
        self._display = display
        self._tasks: dict[str, tuple[rich.progress.TaskID, _Start]] = {}

    def __call__(self, task: str, done: int, total: int | None, note: str = "") -> None:
        now = time.monotonic()
        if task not in self._tasks:
            bar = self._display.add_task(task, total=total, position="", note="")
            self._tasks[task] = bar, _Start(now, done)
        bar, start = self._tasks[task]
        position = start.describe(now, done, total) if done or total else ""
        self._display.update(bar, completed=done, total=total, position=position, note=note)
