import pytest

from specformer_jax import SpecformerError
from specformer_jax.training.output import lease
from specformer_jax.training.output.folder import RunFolder
from specformer_jax.training.output.lease import BEAT_SECONDS
from tests.support.stand_in_bucket import serve_buckets_from
from tests.support.stand_in_cloud import wait_until


@pytest.fixture
def new_run(configure, tmp_path, monkeypatch):
    serve_buckets_from(monkeypatch, tmp_path)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.02)
    return lambda: RunFolder(configure("output_dir=gs://bucket/run"))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "bucket" / "run").mkdir(parents=True)
    return tmp_path / "bucket" / "run" / "run.lease"


def test_a_second_run_in_a_bucket_is_refused(new_run, file, monkeypatch):
    # The holder beats exactly when the other waits, so that no timing is involved.
    first = new_run()
    monkeypatch.setattr(lease, "BEAT_SECONDS", 1e6)
    monkeypatch.setattr(lease.time, "sleep", lambda _: first._lease._renew())
    with first.claimed():
        with pytest.raises(SpecformerError, match="Another run is using"), new_run().claimed():
            pass
        first.check_claim()
    assert not file.exists()


def test_a_holder_keeps_its_lease_moving(new_run, file):
    with new_run().claimed():
        first = file.read_bytes()
        wait_until(lambda: file.read_bytes() not in (first, b""))


def test_a_dead_runs_lease_is_taken_over_within_half_a_minute(new_run, file, monkeypatch):
    waits = []
    monkeypatch.setattr(lease, "BEAT_SECONDS", BEAT_SECONDS)
    monkeypatch.setattr(lease.time, "sleep", waits.append)
    file.write_text('{"owner": "preempted"}')
    run = new_run()
    with run.claimed():
        run.check_claim()
    assert 2 * BEAT_SECONDS < sum(waits) <= 30


def test_a_run_that_lost_its_lease_stops_and_leaves_it_alone(new_run, file, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 1e6)
    run = new_run()
    with run.claimed():
        file.write_text('{"owner": "another"}')
        with pytest.raises(SpecformerError, match="taken over"):
            run.check_claim()
    assert "another" in file.read_text()
