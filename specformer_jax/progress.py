"""How long work tells its caller where it stands."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int | None, note: str = "") -> None:
        """The first call for a task may have `done` above zero, when the task resumes."""


def no_progress(task: str, done: int, total: int | None, note: str = "") -> None:
    pass
