"""Where a job stands, worked out from its slice and from what its workers wrote to the bucket."""

import json
import time
from dataclasses import dataclass
from typing import Literal

from specformer_jax.cloud.gcloud import Gcloud, with_advice
from specformer_jax.cloud.job import Job
from specformer_jax.cloud.slices import SliceState, slice_of

State = Literal["queued", "running", "preempted", "succeeded", "failed", "timed out", "cancelled"]


@dataclass(frozen=True)
class HostStatus:
    """One worker's last word: running, succeeded, failed, interrupted, timed out or stopped."""

    host: str
    state: str
    line: str
    time: float


@dataclass(frozen=True)
class Status:
    state: State
    detail: str
    slice: SliceState
    reports: list[HostStatus]

    @property
    def is_final(self) -> bool:
        return self.state not in ("queued", "running", "preempted")

    @property
    def is_working(self) -> bool:
        """Whether releasing the slice now would cut a worker short."""
        return self.slice.phase == "running" and any(r.state == "running" for r in self.reports)


def read_status(job: Job, gcloud: Gcloud) -> Status:
    # Workers report and then release, so in this order a released slice always has its reports.
    slice_state = slice_of(job).state(gcloud)
    reports = read_reports(job, gcloud)
    verdict = json.loads(gcloud.read(job.verdict_url) or "null")
    return Status(*judge(job, slice_state, reports, verdict), slice_state, reports)


def read_reports(job: Job, gcloud: Gcloud) -> list[HostStatus]:
    lines = gcloud.read(f"{job.attempt_folder}/*.json").splitlines()
    return [HostStatus(**json.loads(line)) for line in lines]


def read_logs(job: Job, gcloud: Gcloud) -> dict[str, str]:
    """Each host's log of this attempt."""
    hosts = [report.host for report in read_reports(job, gcloud)]
    return {host: gcloud.read(f"{job.attempt_folder}/{host}.log") for host in hosts}


def write_verdict(job: Job, gcloud: Gcloud, state: State, detail: str = "") -> None:
    """Ends the job: its workers stop, and no `watch` makes its slice again."""
    gcloud.write(job.verdict_url, json.dumps([state, detail]))


def judge(
    job: Job, slice_state: SliceState, reports: list[HostStatus], verdict: tuple[State, str] | None
) -> tuple[State, str]:
    states = [report.state for report in reports]
    is_down = slice_state.phase in ("lost", "gone")
    if states.count("succeeded") >= job.hosts:
        return "succeeded", f"The {'report' if job.task == 'check' else 'head'} is at {job.result}."
    if verdict:
        return verdict
    # A host that is preempted or out of time makes its peers fail too. So a failure counts only
    # once every host has answered it: one that stays "running" has vanished.
    has_settled = "running" not in states and (is_down or len(reports) >= job.hosts)
    if has_settled and "failed" in states and {"interrupted", "timed out"}.isdisjoint(states):
        failed = reports[states.index("failed")]
        return "failed", f"{failed.host}: {failed.line}"
    if "timed out" in states or time.time() > job.deadline:
        return "timed out", f"Its {job.max_hours:g} hours are up. Submit it again to resume."
    if is_down or (has_settled and "interrupted" in states):
        return "preempted", with_advice(slice_state.detail)
    if reports or slice_state.phase == "running":
        return "running", ""
    return "queued", with_advice(slice_state.detail)


def printable(line: str) -> str:
    """Logs and file names hold users' data, which must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in line)
