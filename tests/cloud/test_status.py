import pytest

from specformer_jax.cloud.slices import SliceState
from specformer_jax.cloud.status import HostStatus, judge


@pytest.mark.parametrize(
    ("phase", "workers", "expected"),
    [
        ("waiting", [], "queued"),
        ("running", [], "running"),
        ("running", ["succeeded", "running"], "running"),
        ("gone", ["succeeded", "succeeded"], "succeeded"),
        ("lost", ["succeeded", "running"], "preempted"),
        ("running", ["failed"], "running"),
        ("running", ["failed", "running"], "running"),
        ("running", ["failed", "stopped"], "failed"),
        ("gone", ["failed"], "failed"),
        # The failure was only the loss of the other host, with a notice and without.
        ("running", ["failed", "interrupted"], "preempted"),
        ("gone", ["failed", "running"], "preempted"),
        ("gone", ["timed out", "failed"], "timed out"),
    ],
)
def test_the_state_of_a_job_on_two_hosts(make_job, phase, workers, expected):
    reports = [HostStatus(f"w{index}", state, "", 0.0) for index, state in enumerate(workers)]
    assert judge(make_job(hosts=2), SliceState(phase), reports, None)[0] == expected


@pytest.mark.parametrize("state", ["succeeded", "failed"])
def test_a_finished_job_does_not_time_out_later(make_job, state):
    job = make_job(submitted=0.0)
    assert judge(job, SliceState("gone"), [HostStatus("w0", state, "", 0.0)], None)[0] == state
