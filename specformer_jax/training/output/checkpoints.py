"""Checkpoints of a run, through Orbax. A save that does not finish leaves the last one whole."""

import errno
import functools
import logging
import os
import sys
import traceback
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import checkpoint_managers

from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import explain_failure
from specformer_jax.training.step import TrainState

KEPT = 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# Orbax logs a failure's whole traceback before it raises it.
logging.getLogger("absl").addFilter(lambda record: not record.exc_info)


class Checkpoints:
    """Orbax and TensorStore raise plain exceptions, so their failures are told by their text."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        _hide_abandoned_transfers()  # They can report before the first failure reaches us.
        options = ocp.CheckpointManagerOptions(
            preservation_policy=checkpoint_managers.LatestN(KEPT),
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
        )
        with explain_failure("open", folder):
            self._manager = ocp.CheckpointManager(folder, options=options)

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: TrainState) -> None:
        with explain_failure("write a checkpoint in", self._folder):
            try:
                self._manager.save(step, args=ocp.args.StandardSave(state), force=True)
            except Exception as error:
                why = next((w for w in map(os.strerror, _NO_ROOM) if w in _story(error)), None)
                if why is None:
                    raise
                size = sum(x.nbytes for x in jax.tree.leaves(state))
                raise SpecformerError(
                    f"Cannot write a checkpoint of {size / 1e6:,.1f} MB in {self._folder}: "
                    f"{why.lower()}. Free some space and run again: it resumes from step "
                    f"{self.latest_step or 0}."
                ) from error

    def restore(self, step: int, layout: TrainState) -> TrainState:
        """Onto the devices of `layout`, whichever devices saved it."""
        try:
            return self._manager.restore(step, args=ocp.args.StandardRestore(layout))
        except Exception as error:
            if "RESOURCE_EXHAUSTED" in _story(error):
                raise
            raise SpecformerError(
                f"Cannot read {self._folder / str(step)} ({_story(error)[:160]}). Run again, and "
                "if it is damaged, delete it: the run resumes from the checkpoint before."
            ) from error


@functools.cache
def _hide_abandoned_transfers() -> None:
    """Orbax raises the first array's failure. Each of the others would print its own, later."""

    def is_abandoned(error: BaseException | None) -> bool:
        frames = traceback.walk_tb(error.__traceback__) if error else ()
        in_orbax = any(f.f_globals.get("__name__", "").startswith("orbax.") for f, _ in frames)
        return in_orbax or "tensorstore/" in str(error) or str(error) == "Event loop is closed"

    def report(unraisable: Any) -> None:
        if not is_abandoned(unraisable.exc_value):
            report_others(unraisable)

    report_others, sys.unraisablehook = sys.unraisablehook, report
    logging.getLogger("asyncio").addFilter(
        lambda record: not (record.exc_info and is_abandoned(record.exc_info[1]))
    )


def _story(error: BaseException | None) -> str:
    """An error's text on one line, with that of its causes."""
    return "" if error is None else " ".join([*str(error).split(), _story(error.__cause__)]).strip()
