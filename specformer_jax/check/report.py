"""The check's report: JSON that can be attached to a bug."""

import contextlib
import importlib.metadata
import json
import os
import platform
import time
from pathlib import Path
from typing import Any

import jax
from etils import epath

from specformer_jax.check.finding import Finding
from specformer_jax.check.workload import Workload
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import as_path, explain_failure, is_remote, read_json
from specformer_jax.files.versioned import Format
from specformer_jax.platform.machine import thread_count

KIND = "specformer check"
REPORT_FORMAT = Format(dict[str, Any], 1)
_LONGEST_REPORT = 2**24
_PACKAGES = ["specformer-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "libtpu"]
_PACKAGES += ["jax-cuda12-plugin", "jax-cuda13-plugin", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"]
# Listed one by one, since others may hold secrets.
_VARIABLES = ["JAX_PLATFORMS", "XLA_FLAGS", "LIBTPU_INIT_ARGS"]
_VARIABLES += ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"]
_VARIABLES += ["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SPECFORMER_BACKEND"]


class Report:
    """It is written anew after each part, so that a crash leaves what came before it."""

    def __init__(self, output: str | None) -> None:
        self.file = None if output is None else as_path(output)
        self.findings: dict[str, Finding] = {}
        self._setup: dict[str, Any] = {}
        if self.file and (output == "-" or not _may_replace(self.file)):
            raise SpecformerError(
                f"--output {output} is neither a new file nor a check's report. Name another."
            )

    @property
    def failed(self) -> list[str]:
        return [name for name, finding in self.findings.items() if finding.verdict == "failed"]

    def begin(self, workload: Workload) -> None:
        if self.file is None and jax.process_count() > 1:
            raise SpecformerError(
                "Several hosts save a checkpoint together, beside the report. Give an --output "
                "in a folder that all can reach."
            )
        settings = workload.config.model_dump(
            mode="json", include={"dtype", "mesh", "head", "train"}
        )
        self._setup = {"machine": _machine(), "workload": {"model": workload.name, **settings}}
        self._write("unfinished")

    def add(self, name: str, finding: Finding) -> None:
        self.findings[name] = finding
        self._write("unfinished")

    def finish(self) -> None:
        self._write("failed" if self.failed else "passed")

    def _write(self, verdict: str) -> None:
        if self.file is None or jax.process_index():
            return
        parts = {
            name: {"verdict": finding.verdict, "summary": finding.summary, **finding.details}
            for name, finding in self.findings.items()
        }
        heading = {"kind": KIND, "verdict": verdict}
        # JSON has no NaN, so it becomes text.
        record = json.loads(
            json.dumps(heading | self._setup | {"parts": parts}), parse_constant=str
        )
        REPORT_FORMAT.write(self.file, record)
        if is_remote(self.file):
            time.sleep(1)  # Cloud Storage allows an object one write a second.


def _may_replace(file: epath.Path) -> bool:
    with explain_failure("read", file):
        if not file.exists():
            return True
        if not (is_remote(file) or Path(file).is_file()):
            return False
        length = file.stat().length
    with contextlib.suppress(SpecformerError):
        return not length or (length < _LONGEST_REPORT and read_json(file).get("kind") == KIND)
    return False


def _machine() -> dict[str, Any]:
    versions, device = {"python": platform.python_version()}, jax.local_devices()[0]
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {
        "system": platform.platform(),
        "hosts": jax.process_count(),
        "devices": jax.device_count(),
        "device_kind": device.device_kind,
        "device_bytes": (device.memory_stats() or {}).get("bytes_limit"),
        "runtime": device.client.platform_version,
        "cpu_threads": thread_count(),
        "versions": versions,
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
