"""The `gcloud` program, which is the only way that this package reaches Google Cloud."""

import json
import re
import subprocess
from dataclasses import dataclass, field
from typing import Any

from specformer_jax.errors import SpecformerError

Command = list[str]

_MISSING = r"NOT_FOUND|was not found|matched no objects"
_ADVICE = {
    r"gcloud auth login|Reauthentication": "Sign in with `gcloud auth login`.",
    r"SERVICE_DISABLED|has not been used in project": (
        "Turn the API on with `gcloud services enable tpu.googleapis.com compute.googleapis.com`."
    ),
    r"quota": (
        "Ask for quota at https://console.cloud.google.com/iam-admin/quotas, or try a smaller "
        "--tpu or another --zone. Spot and on-demand TPUs have separate quotas."
    ),
    r"RESOURCE_POOL_EXHAUSTED|STOCKOUT|no more capacity|not have enough resources": (
        "The zone has no such TPU free: try another --zone, or wait in line with --via queued."
    ),
}


class GcloudError(SpecformerError):
    """A command that failed, in gcloud's own words."""

    @property
    def missing(self) -> bool:
        return re.search(_MISSING, str(self)) is not None

    @property
    def already_exists(self) -> bool:
        return re.search(r"ALREADY_EXISTS|already exists", str(self)) is not None


def with_advice(message: str) -> str:
    """Google's message, then what to do about it where we know."""
    for pattern, advice in _ADVICE.items():
        if re.search(pattern, message, re.IGNORECASE):
            return f"{message}\n{advice}"
    return message


@dataclass
class Gcloud:
    """Runs commands without a shell. A dry run notes them in `skipped`, and they print nothing."""

    dry_run: bool = False
    skipped: list[Command] = field(default_factory=list)

    def run(self, command: Command, stdin: str = "") -> str:
        if self.dry_run:
            self.skipped.append(command)
            return ""
        try:
            done = subprocess.run(
                command, input=stdin, capture_output=True, encoding="utf-8", errors="replace"
            )
        except (FileNotFoundError, PermissionError):  # A closed folder on the PATH gives that.
            raise SpecformerError(
                "gcloud is not on the PATH. Install it from https://cloud.google.com/sdk and sign "
                "in with `gcloud auth login`."
            ) from None
        if done.returncode != 0:
            raise GcloudError(
                with_advice(done.stderr.strip() or f"gcloud exited {done.returncode}.")
            )
        return done.stdout

    def run_if_present(self, command: Command) -> str:
        """What the command prints, or nothing if its subject does not exist."""
        try:
            return self.run(command)
        except GcloudError as error:
            if error.missing:
                return ""
            raise

    def describe(self, command: Command) -> Any:
        """The command's JSON, or None if its subject does not exist."""
        return json.loads(self.run_if_present([*command, "--format=json"]) or "null")

    def read(self, url: str) -> str:
        """The objects that match `url`, one after another."""
        command = ["gcloud", "storage", "cat", url]
        try:
            return self.run_if_present(command)
        except GcloudError:  # A worker may replace an object between its listing and its reading.
            return self.run_if_present(command)

    def write(self, url: str, text: str) -> None:
        self.run(["gcloud", "storage", "cp", "-", url], stdin=text)


def default_project(gcloud: Gcloud) -> str:
    if project := gcloud.run(["gcloud", "config", "get", "project"]).strip():
        return project
    if gcloud.dry_run:
        return "your-project"
    raise SpecformerError("gcloud has no default project. Name one with --project.")
