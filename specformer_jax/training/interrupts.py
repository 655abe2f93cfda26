"""SIGTERM and Ctrl-C: stop at once, or after saving if there is something to save."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from specformer_jax.training.hosts import largest_of_all_hosts


class Interrupted(BaseException):
    """The run stopped on a signal. The same command resumes it."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = number


class Interrupts:
    def __init__(self) -> None:
        # While set, the first signal is only noted, for `agreed` to report.
        self.deferred = False
        self._received = 0

    @contextlib.contextmanager
    def handled(self) -> Iterator["Interrupts"]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def agreed(self) -> int:
        """The signal that any host has had, or zero. Every host must ask at the same step."""
        return largest_of_all_hosts(self._received)

    def _receive(self, number: int, _: FrameType | None) -> None:
        impatient = self._received == number == signal.SIGINT
        self._received = number  # In any case: Python drops what is raised inside a finaliser.
        if impatient or not self.deferred:
            raise Interrupted(number)
        with contextlib.suppress(OSError):  # Unbuffered, since the signal may have come in a write.
            os.write(2, b"Stopping after this step, once it is saved.\n")
