"""Results go to stdout. Lines for the user go to stderr, as plain text."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def write_stdout(text: str) -> None:
    print(text, end="", flush=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def can_show_bars() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def explain_wait(line: str, seconds: float = 3.0) -> Iterator[None]:
    """A moving bar on a terminal. A log gets `line` only if the work turns out to be slow."""
    if can_show_bars():
        from specformer_jax.cli.bars import show_wait

        with show_wait(line.removesuffix(".")):
            yield
        return
    timer = threading.Timer(seconds, say, [line])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A lost notice must not stop the work.
            say(self.format(record))


@contextlib.contextmanager
def show_notices() -> Iterator[None]:
    """Prints what the lower layers log, once, whatever other libraries do to the root logger."""
    logger, handler = logging.getLogger("specformer_jax"), _Notices()
    level, logger.propagate = logger.level, False
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True
