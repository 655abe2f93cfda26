"""What a host is told to do: the worker's plan, and the shell scripts that start and stop it."""

import json
import shlex
from importlib.resources import files
from pathlib import Path

from specformer_jax.cloud.gcloud import Command
from specformer_jax.cloud.job import Job
from specformer_jax.cloud.slices import slice_of

# TPU images come with Python 3.10 at best, so uv brings a newer one.
UV_INSTALLER = "https://astral.sh/uv/0.13.7/install.sh"
# It is saved first, since a pipe would hide a failed download.
_INSTALL_UV = (
    f"command -v uv || (curl --retry 5 -LsSf -o install-uv.sh {UV_INSTALLER}"
    " && UV_UNMANAGED_INSTALL=bin sh install-uv.sh)"
)

# The worker is written out here and not fetched: it must release the slice even if it turns
# out that the slice cannot read the bucket.
_STARTUP = """\
#!/bin/bash
mkdir -p {home} && cd {home} || exit
printf %s {plan} > plan.json
printf %s {worker} > worker.py
export HOME="${{HOME:-/root}}" PATH="$PWD/bin:$PATH:/snap/bin" PYTHONUNBUFFERED=1
export SPECFORMER_DISTRIBUTED={distributed}
# Without this, JAX would train on the host's CPU if it could not open the TPU.
export JAX_PLATFORMS="${{JAX_PLATFORMS:-tpu,cpu}}"
ulimit -n "$(ulimit -Hn)"
ulimit -l "$(ulimit -Hl)"
exec python3 worker.py "$HOSTNAME"
"""

# Google allows a preempted host about 30 seconds, and stops it once this script returns.
_SHUTDOWN = """\
#!/bin/bash
cd {home} || exit
flock --nonblock worker.pid true || kill -TERM "$(cat worker.pid)"
flock --timeout 90 worker.pid true
"""


def worker_steps(job: Job) -> list[Command]:
    """All but the last are set-up, and may be run again."""
    python = "venv/bin/python"
    prefetch = [python, "-m", "specformer_jax.cloud.prefetch", "config.yaml"]
    arguments = ["--output", job.result] if job.task == "check" else ["--config", "config.yaml"]
    return [
        ["gcloud", "storage", "cp", f"{job.folder}/bundle.tar.gz", "bundle.tar.gz"],
        ["tar", "-xzf", "bundle.tar.gz"],
        ["sh", "-c", _INSTALL_UV],
        ["uv", "venv", "--allow-existing", f"--python={job.python}", "venv"],
        ["uv", "pip", "install", f"--python={python}", "--requirements=requirements.txt"],
        *([prefetch] if job.prefetches else []),
        [python, "-m", "specformer_jax", job.task, *arguments],
    ]


def read_token_command(job: Job) -> Command:
    if job.hf_secret is None:
        return []
    flags = [f"--secret={job.hf_secret}", f"--project={job.project}"]
    return ["gcloud", "secrets", "versions", "access", "latest", *flags]


def write_scripts(job: Job, folder: Path) -> None:
    plan = {
        "steps": worker_steps(job),
        "read_token": read_token_command(job),
        "release": slice_of(job).release_commands(),
        "attempt_folder": job.attempt_folder,
        "verdict_url": job.verdict_url,
        "hosts": job.hosts,
        "deadline": job.deadline,
        "poll_seconds": job.poll_seconds,
    }
    home = f'"${{HOME:-/root}}"/specformer/{shlex.quote(job.resource)}'
    startup = _STARTUP.format(
        home=home,
        plan=shlex.quote(json.dumps(plan)),
        worker=shlex.quote(files(__package__).joinpath("worker.py").read_text()),
        distributed=int(job.hosts > 1),
    )
    (folder / "startup.sh").write_text(startup, newline="\n")
    (folder / "shutdown.sh").write_text(_SHUTDOWN.format(home=home), newline="\n")
