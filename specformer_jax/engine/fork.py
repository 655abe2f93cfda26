"""A forked child inherits JAX's state without its threads, so it would wait for them for good."""

import functools
import os

from specformer_jax.errors import SpecformerError


@functools.cache
def _first_process() -> int:
    """A child inherits the cached value."""
    return os.getpid()


def refuse_forked_child() -> None:
    """Raises in a process that was forked from one that had called this."""
    if _first_process() != os.getpid():
        raise SpecformerError(
            "This process was forked after an engine was loaded, and JAX cannot run in it. Start "
            "workers with multiprocessing.get_context('spawn'), and load an engine in each."
        )
