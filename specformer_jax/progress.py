"""How long work tells its caller where it stands."""

from contextvars import ContextVar
from typing import Protocol

# The `tqdm_class` for downloads from the hub. None leaves the hub's client its own bars.
download_bar: ContextVar[type | None] = ContextVar("download_bar", default=None)


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int | None, note: str = "") -> None:
        """The first call for a task may have `done` above zero, when the task resumes."""


def no_progress(task: str, done: int, total: int | None, note: str = "") -> None:
    pass
