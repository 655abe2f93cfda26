"""`metrics.jsonl`: a line for each logged step."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from specformer_jax.files.storage import explain_failure, is_remote, write_atomically

# Cloud Storage allows one write a second to an object, and cannot append to one.
UPLOAD_SECONDS = 1.0


class MetricsFile:
    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self.lines: list[dict[str, Any]] = []
        self._uploaded, self._next_upload = 0, -math.inf

    def rewind(self, step: int) -> None:
        """Lines past `step` came after the checkpoint, and are about to be written again."""
        with explain_failure("read", self._path):
            old = self._path.read_bytes().splitlines() if self._path.exists() else []
        self.lines = [json.loads(line) for line in old if _step_of(line) <= step]
        self._write_whole()

    def append(self, metrics: Mapping[str, Any]) -> None:
        self.lines.append(dict(metrics))
        if not is_remote(self._path):
            with explain_failure("write", self._path), Path(self._path).open("a") as file:
                file.write(f"{json.dumps(metrics)}\n")
        elif time.monotonic() >= self._next_upload:
            self._write_whole()

    def flush(self) -> None:
        """Uploads the lines that were held back, as soon as the bucket allows."""
        if is_remote(self._path) and self._uploaded < len(self.lines):
            time.sleep(max(self._next_upload - time.monotonic(), 0))
            self._write_whole()

    def _write_whole(self) -> None:
        text = "".join(f"{json.dumps(line)}\n" for line in self.lines)
        write_atomically(self._path, text.encode())
        self._uploaded, self._next_upload = len(self.lines), time.monotonic() + UPLOAD_SECONDS


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf  # A kill or a power cut damaged this line.
