"""The record of a submitted job. It lives in the bucket, so any machine can follow the job."""

import contextlib
import json
import re
import secrets
import time
from dataclasses import dataclass, field
from typing import Literal

from specformer_jax.cloud.gcloud import Gcloud
from specformer_jax.cloud.shapes import Shape, find_shape
from specformer_jax.errors import SpecformerError
from specformer_jax.files.cache import cache_dir
from specformer_jax.files.storage import write_atomically
from specformer_jax.files.versioned import Format

# gcloud gives meaning to commas, wildcards and leading dashes, so names are held to plain ones.
_NAME = r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?"
_FOLDER = r"gs://[a-z0-9][a-z0-9._-]+(/[\w=+-][\w.=+-]*)*"
_RULES = {
    "name": ("--name", _NAME, "up to 40 lower-case letters, digits and hyphens, a letter first"),
    "output_dir": ("--bucket", _FOLDER, "gs://BUCKET/FOLDER, of letters, digits and . _ - + ="),
    "project": ("--project", r"[a-z0-9][a-z0-9.:-]+", "a project's ID, such as my-project"),
    "zone": ("--zone", r"[a-z]+-[a-z]+\d+-[a-z0-9]+", "a zone, such as us-east5-b"),
    "existing": ("--existing", r"[a-z][a-z0-9_-]*", "the name of a TPU VM"),
    "service_account": ("--service-account", r"\w[\w.+-]*@[\w.-]+", "an email address"),
    "hf_secret": ("--hf-secret", r"(?!hf_\w{30})\w[\w-]*", "a secret's name, never the token"),
}


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    output_dir: str
    project: str
    zone: str
    via: Literal["queued", "compute"] = "queued"
    tpu: str | None = None
    existing: str | None = None
    spot: bool = False
    service_account: str | None = None
    create_flags: list[str] = field(default_factory=list)
    hf_secret: str | None = None
    max_hours: float = 24.0
    poll_seconds: float = 30.0

    id: str = field(default_factory=lambda: secrets.token_hex(4))
    submitted: float = field(default_factory=time.time)
    python: str = ""
    hosts: int = 1
    attempt: int = 1
    has_run: bool = False  # Whether a worker reported in an earlier attempt.
    # Since version 2.
    task: Literal["train", "check"] = "train"
    prefetches: bool = False  # Whether set-up downloads the model.

    def __post_init__(self) -> None:
        for key, (flag, pattern, wanted) in _RULES.items():
            value = getattr(self, key)
            # The value is not echoed, since it could be a token given to the wrong flag.
            if value is not None and not re.fullmatch(pattern, value, re.ASCII):
                raise SpecformerError(f"{flag} must be {wanted}.")
        if not 0 < self.max_hours <= 2400:
            raise SpecformerError("--max-hours must be above 0 and at most 2400.")
        if not 0 < self.poll_seconds <= 300:
            raise SpecformerError("--poll-seconds must be above 0 and at most 300.")
        if not all(flag.startswith("--") for flag in self.create_flags):
            raise SpecformerError("Write each --create-flag as in --create-flag=--network=my-net.")
        if self.existing:
            if self.spot or self.service_account or self.create_flags:
                raise SpecformerError(
                    "--spot, --service-account and --create-flag describe a new TPU. "
                    "Leave them out with --existing."
                )
        elif self.shape.machine_type is None and self.via == "compute":
            raise SpecformerError(f"Compute Engine has no {self.shape.chip}. Use --via queued.")

    @property
    def shape(self) -> Shape:
        if self.tpu is None:
            raise SpecformerError("Name a slice to create, as in --tpu v6e-8, or use --existing.")
        return find_shape(self.tpu)

    @property
    def deadline(self) -> float:
        return self.submitted + 3600 * self.max_hours

    @property
    def result(self) -> str:
        return f"{self.output_dir}/{'check.json' if self.task == 'check' else 'head'}"

    @property
    def resource(self) -> str:
        """The name of all that this attempt creates. Nothing else has it, for the ID is random."""
        return f"{self.name}-{self.id}-{self.attempt}"

    @property
    def folder(self) -> str:
        return f"{self.output_dir}/job/{self.id}"

    @property
    def attempt_folder(self) -> str:
        return f"{self.folder}/attempt-{self.attempt}"

    @property
    def verdict_url(self) -> str:
        """An object whose presence tells every worker to stop."""
        return f"{self.folder}/verdict.json"


# The fields that version 2 added have defaults, so version 1 needs no upgrade.
JOB_FORMAT = Format(Job, 2, remedy="Move it, or use another --name.")


def save_job(job: Job, gcloud: Gcloud) -> None:
    gcloud.write(f"{job.output_dir}/job/job.json", json.dumps(JOB_FORMAT.dump(job), indent=2))
    if not gcloud.dry_run:
        with contextlib.suppress(SpecformerError):  # Its folder names the job too.
            write_atomically(cache_dir("jobs") / job.name, job.output_dir.encode())


def handle_of(job: Job) -> str:
    """The shortest name that `find_job` knows it by."""
    return job.name if _remembered_folder(job.name) == job.output_dir else job.output_dir


def _remembered_folder(name: str) -> str | None:
    with contextlib.suppress(OSError):
        return (cache_dir("jobs") / name).read_text(errors="replace")
    return None


def read_job(output_dir: str, gcloud: Gcloud) -> Job | None:
    """The job last submitted to `output_dir`."""
    url = f"{output_dir}/job/job.json"
    text = gcloud.read(url)
    return JOB_FORMAT.loads(text, url) if text else None


def find_job(name: str, gcloud: Gcloud) -> Job:
    """The job with this name, if this machine submitted it, or with this output folder."""
    remembered = _remembered_folder(name) if re.fullmatch(_NAME, name) else None
    output_dir = remembered or name.rstrip("/")
    if re.fullmatch(_FOLDER, output_dir) and (job := read_job(output_dir, gcloud)):
        return job
    raise SpecformerError(
        f"There is no job {name!r}. For a job submitted from another machine, "
        "give its output folder, as in gs://my-bucket/my-job."
    )
