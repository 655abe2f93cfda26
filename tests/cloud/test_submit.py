"""From the command to a released slice, with nobody watching."""

import re
import subprocess

import pytest

from specformer_jax.cloud.bundle import Bundle
from specformer_jax.cloud.gcloud import Gcloud
from specformer_jax.cloud.job import find_job
from specformer_jax.cloud.scripts import worker_steps
from specformer_jax.cloud.status import read_logs, read_status
from specformer_jax.cloud.submit import submit
from specformer_jax.errors import SpecformerError
from tests.support.stand_in_cloud import QUOTA_ERROR, wait_until
from tests.support.stand_in_gcloud import QUEUED, TPU_VM

gcloud = Gcloud()


def test_a_job_that_leaves_the_queue_later_runs_and_releases_its_slice(cloud, start):
    cloud.run_out_of_capacity()
    job = start(tpu="v5p-16")
    assert read_status(job, gcloud).state == "queued"

    cloud.order("exit 0", "w0")
    cloud.boot(QUEUED, job.resource)
    wait_until(lambda: "succeeded" in [r.state for r in read_status(job, gcloud).reports])
    assert read_status(job, gcloud).state == "running"  # The other host is still at work.
    cloud.order("echo wrote the head", "w1")
    wait_until(lambda: not cloud.resources())

    assert read_status(job, gcloud).state == "succeeded"
    first, second = read_logs(job, gcloud).values()
    assert "SPECFORMER_DISTRIBUTED=1" in first
    assert second.endswith("wrote the head\n")


def test_one_failing_host_stops_the_others_and_releases_the_slice(cloud, start):
    job = start(tpu="v5p-16", via="compute")
    cloud.wait_for_training(*cloud.slices()[0])
    cloud.order("echo out of memory; exit 1", "w1")
    wait_until(lambda: not cloud.slices())

    status = read_status(job, gcloud)
    assert (status.state, status.detail) == ("failed", f"{job.resource}-w1: out of memory")
    assert "saved a checkpoint" in read_logs(job, gcloud)[f"{job.resource}-w0"]


def test_a_failed_set_up_releases_the_slice_even_with_an_older_gcloud(cloud, start):
    cloud.write_program("bin/uv", "#!/bin/sh\necho no such package; exit 1")
    cloud.fail("compute tpus queued-resources delete", "Invalid choice", on_host=True, times=1)
    job = start()
    wait_until(lambda: not cloud.resources())
    assert read_status(job, gcloud).detail.endswith("no such package")
    assert cloud.calls(on_host=True)[-1][:2] == ["gcloud", "alpha"]


def test_downloads_that_fail_in_set_up_are_tried_again(cloud, start):
    (cloud.root / "secrets/hub").write_text("token")
    cloud.fail("secrets versions access", "HTTPError 503", on_host=True, times=1)
    cloud.fail("bundle.tar.gz", "HTTPError 503", on_host=True, times=1)
    # The host has no uv, and the first download of its installer fails.
    (cloud.root / "bin/uv").rename(cloud.root / "uv")
    installer = 'cp "$STAND_IN_CLOUD/uv" "$STAND_IN_CLOUD/bin/"'
    once = "[ -e tried ] || { touch tried; exit 6; }"
    cloud.write_program("bin/curl", f"#!/bin/sh\n{once}\necho '{installer}' > install-uv.sh")
    cloud.order("echo trained; exit 1")
    job = start(hf_secret="hub")
    wait_until(lambda: not cloud.resources())

    [log] = read_logs(job, gcloud).values()
    assert (log.count("Trying again."), log.count("trained")) == (3, 1)


def test_the_worker_stops_and_releases_the_slice_at_the_deadline(cloud, start):
    job = start(max_hours=2 / 3600)
    wait_until(lambda: not cloud.resources())
    status = read_status(job, gcloud)
    assert [status.state, status.reports[0].state] == ["timed out", "timed out"]


def test_an_existing_vm_is_used_and_never_released(cloud, start):
    cloud.add_vm("mine", hosts=2)
    job = start(tpu=None, existing="mine")
    cloud.wait_for_training(TPU_VM, "mine")  # The job has outlived its ssh command.
    (ssh,) = [command for command in cloud.calls() if "ssh" in command]
    subprocess.run(ssh, check=True)  # As gcloud does when a connection drops.
    cloud.order("exit 0")
    wait_until(lambda: read_status(job, gcloud).state == "succeeded")

    assert [log.count("training with") for log in read_logs(job, gcloud).values()] == [1, 1]
    assert cloud.resources() == [(TPU_VM, "mine")]
    assert not any("delete" in command for command in cloud.calls() + cloud.calls(on_host=True))


def test_an_existing_vm_that_cannot_write_to_the_bucket_fails_at_once(cloud, start):
    cloud.add_vm("mine", hosts=1, kind="instances")
    cloud.fail("/hosts/", "HTTPError 403: Provided scope(s) are not authorized", on_host=True)
    with pytest.raises(SpecformerError, match="403"):
        start(tpu=None, existing="mine", via="compute")
    assert cloud.resources() == [("instances", "mine")]


def test_a_quota_error_names_the_fix_and_leaves_nothing_behind(cloud, start):
    cloud.fail("instance-groups managed create", QUOTA_ERROR)
    with pytest.raises(SpecformerError, match=r"Limit: 0 in zone us-east5-b.\nAsk for quota"):
        start(tpu="v6e-16", via="compute")
    assert cloud.resources() == []
    assert read_status(find_job("run", gcloud), gcloud).state == "failed"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output_dir": "gs://no-bucket/run"}, "Cannot write to gs://no-bucket/run.*not found"),
        ({"hf_secret": "absent"}, "has no secret absent"),
        ({"existing": "absent"}, "has no TPU VM absent in us-east5-b"),
    ],
)
def test_what_is_missing_is_found_before_a_slice_is_asked_for(cloud, start, changes, message):
    with pytest.raises(SpecformerError, match=message):
        start(**changes)
    assert not any({"create", "ssh", "rsync"} & set(command) for command in cloud.calls())


@pytest.mark.parametrize(
    ("scene", "changes", "message"),
    [
        (lambda cloud: cloud.grant("roles/storage.objectAdmin"), {}, "--role=roles/tpu.admin"),
        (lambda cloud: cloud.grant("roles/tpu.admin"), {"via": "compute"}, "instanceAdmin"),
        (lambda cloud: cloud.grant("roles/editor", condition={}), {}, "no role for that"),
        (lambda cloud: cloud.fail("get-iam-policy", "PERMISSION_DENIED"), {}, "cannot be read"),
        (lambda cloud: None, {"service_account": "me@a.com"}, "serviceAccount:me@a.com"),
        (lambda cloud: None, {"create_flags": ["--no-scopes"]}, "its rights are unknown"),
    ],
)
def test_a_slice_that_may_not_release_itself_is_refused(cloud, start, scene, changes, message):
    scene(cloud)
    with pytest.raises(SpecformerError, match=f"(?s)billed.*{message}.*--skip-release-check"):
        start(**changes)
    assert not any({"create", "rsync"} & set(command) for command in cloud.calls())


def test_the_installer_has_a_fixed_version(make_job):
    [url] = re.findall(r"https://\S+", str(worker_steps(make_job())))
    assert re.search(r"/uv/\d+\.\d+\.\d+/", url)


def test_a_live_job_is_not_replaced_but_a_preempted_one_is(cloud, start):
    cloud.run_out_of_capacity()
    first = start()
    with pytest.raises(SpecformerError, match="run is still queued"):
        start()
    cloud.set_phase(QUEUED, first.resource, "lost")
    second = start()
    assert cloud.resources() == [(QUEUED, second.resource)]
    assert find_job("run", gcloud) == find_job("gs://bucket/run/", gcloud) == second


def test_the_token_reaches_the_trainer_and_no_log_or_command(cloud, start, monkeypatch):
    token = "hf_" + "s3cret" * 6
    monkeypatch.setenv("HF_TOKEN", token)
    (cloud.root / "secrets/hub").write_text(token)
    cloud.order('echo "401 for $HF_TOKEN of ${#HF_TOKEN} letters"; exit 1')
    job = start(hf_secret="hub")
    wait_until(lambda: not cloud.resources())

    assert read_status(job, gcloud).detail.endswith("401 for [HF_TOKEN] of 39 letters")
    files = [path for path in cloud.root.rglob("*") if path.is_file()]
    assert [path.name for path in files if token.encode() in path.read_bytes()] == ["hub"]


@pytest.mark.parametrize("changes", [{}, {"via": "compute", "tpu": "v6e-16", "spot": True}])
def test_a_dry_run_lists_what_a_real_one_runs_and_runs_nothing(cloud, make_job, start, changes):
    cloud.run_out_of_capacity()
    job, dry = make_job(**changes), Gcloud(dry_run=True)
    submit(job, Bundle({}), dry)
    assert cloud.calls() == []
    submit(job, Bundle({}), gcloud)

    def without_temporary_paths(commands):
        return [[word for word in command if "/specformer-" not in word] for command in commands]

    assert without_temporary_paths(dry.skipped) == without_temporary_paths(cloud.calls())


@pytest.mark.parametrize("file", ["other", "gcloud"], ids=["absent", "not executable"])
def test_a_missing_gcloud_is_named(make_job, monkeypatch, tmp_path, file):
    (tmp_path / file).touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SpecformerError, match="gcloud is not on the PATH"):
        submit(make_job(), Bundle({}), gcloud)
