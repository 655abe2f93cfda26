"""One writer for a folder in a bucket, which has no locks.

The holder keeps rewriting a small object. One that stands still belongs to a run that has died,
so no clocks need to agree.
"""

import contextlib
import json
import logging
import threading
import time
import uuid
from collections.abc import Iterator

from etils import epath

from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import explain_failure, write_atomically

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
BEAT_SECONDS = 4.0
BEATS_TO_EXPIRE = 5


class Lease:
    def __init__(self, file: epath.Path) -> None:
        self._file, self._owner = file, uuid.uuid4().hex

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._wait_until_free()
        self._renew()
        released = threading.Event()
        heart = threading.Thread(target=self._beat, args=[released], daemon=True)
        heart.start()
        try:
            yield
        finally:
            released.set()
            heart.join()
            with contextlib.suppress(SpecformerError), explain_failure("delete", self._file):
                self.check()
                self._file.unlink()

    def check(self) -> None:
        """Of two runs that start at one instant, or after a long stall, only one passes."""
        if self._owner.encode() not in self._read():
            raise SpecformerError(
                f"Another run has taken over {self._file.parent}. Let it go on, or give this "
                "one another output_dir."
            )

    def _wait_until_free(self) -> None:
        if not (found := self._read()):
            return
        log.info("Checking that no other run is using %s.", self._file.parent)
        for _ in range(BEATS_TO_EXPIRE):
            time.sleep(BEAT_SECONDS)
            if not (now := self._read()):
                return
            if now != found:
                raise in_use(self._file.parent)

    def _beat(self, released: threading.Event) -> None:
        while not released.wait(BEAT_SECONDS):
            with contextlib.suppress(SpecformerError):  # The run's own next check reports it.
                self.check()
                self._renew()

    def _renew(self) -> None:
        record = {"format_version": FORMAT_VERSION, "owner": self._owner, "beat": uuid.uuid4().hex}
        write_atomically(self._file, json.dumps(record).encode())

    def _read(self) -> bytes:
        with explain_failure("read", self._file):
            # An object that is replaced between its look-up and its download seems to be missing.
            for _ in range(2):
                with contextlib.suppress(FileNotFoundError):
                    return self._file.read_bytes()
        return b""


def in_use(folder: epath.Path) -> SpecformerError:
    return SpecformerError(
        f"Another run is using {folder}. Wait for it, or set another output_dir."
    )
