"""Whatever a user can cause or fix ends in one line. Only our own faults get a traceback."""

import contextlib
import errno
import logging
import os
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

import typer

from specformer_jax.cli.terminal import say
from specformer_jax.errors import SpecformerError

_LESS_MEMORY = (
    "Lower --batch-size or --max-length (in training, train.batch_size or train.pack_length), "
    "or spread the model over more devices with a mesh."
)


def stop(message: str, by_signal: int | None = None) -> NoReturn:
    """Exits with 1, or as a shell reports a signal."""
    with contextlib.suppress(OSError):
        say(message)
    _drop_unwritable_output()
    raise typer.Exit(1 if by_signal is None else 128 + by_signal)


@contextlib.contextmanager
def explain_failures() -> Iterator[None]:
    # It warns at length of a read-only home, and works all the same.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    try:
        yield
        sys.stdout.flush()  # At exit a failure could no longer be explained.
    except SpecformerError as error:
        stop(f"Error: {error}")
    except KeyboardInterrupt:
        stop("Interrupted.", signal.SIGINT)
    except BrokenPipeError:
        stop("Stopped: the program that read the output has closed it.", signal.SIGPIPE)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        stop(f"Error: no space is left for {error.filename or 'the output'}. Free some and retry.")
    except MemoryError:
        stop(f"Error: this machine ran out of memory. {_LESS_MEMORY}")
    except (RuntimeError, ValueError) as error:  # XLA raises both, and has no class for this.
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        stop(f"Error: the device ran out of memory. {_LESS_MEMORY}")


def _drop_unwritable_output() -> None:
    """Or Python would try it again as it exits, and complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
