"""However a run stops, the same command ends in the head of an unbroken run."""

import shutil
import signal

import pytest

from specformer_jax.training.interrupts import Interrupted, Interrupts
from specformer_jax.training.output.folder import RunFolder
from specformer_jax.training.output.lease import in_use
from specformer_jax.training.run import train
from tests.support.runs import (
    assert_close_heads,
    head_bytes,
    metrics_of,
    saved_steps,
    signal_at,
    started,
)
from tests.support.stand_in_gcs_server import serve_gcs
from tests.support.stand_in_hosts import two_hosts


def shards_of(folder):
    return {path.name: path.read_bytes() for path in (folder / "corpus").glob("*.safetensors")}


def run_into(accident, settings, **variables):
    with started(accident, settings, **variables) as process:
        return process.wait()


def on_two_hosts(accident, settings):
    """Each host's exit code and last line. The accident happens to the second."""
    settings, hosts = [*settings, "mesh=data=2"], two_hosts() | {"JAX_NUM_CPU_DEVICES": "1"}
    with (
        started("none", settings, **hosts, JAX_PROCESS_ID="0") as first,
        started(accident, settings, **hosts, JAX_PROCESS_ID="1") as second,
    ):
        lines = [host.communicate()[0].decode().splitlines()[-1] for host in (first, second)]
    return list(zip((first.returncode, second.returncode), lines, strict=True))


def test_kills_in_generation_in_training_and_in_a_save(tiny_run, configure, unbroken, tmp_path):
    settings = [*tiny_run, f"output_dir={tmp_path}"]
    assert run_into("killed in generation", settings) == -signal.SIGKILL
    assert 0 < len(shards_of(tmp_path)) < len(shards_of(unbroken))

    assert run_into("killed in training", settings) == -signal.SIGKILL
    assert (saved_steps(tmp_path), metrics_of(tmp_path, "step")) == (["2"], [0, 1, 2, 3])

    assert run_into("killed in a save", settings) == -signal.SIGKILL
    whole, partial = saved_steps(tmp_path)
    assert (whole, partial.startswith("4.orbax-checkpoint-tmp")) == ("2", True)

    train(configure())
    assert head_bytes(tmp_path) == head_bytes(unbroken)
    assert metrics_of(tmp_path, "loss") == metrics_of(unbroken, "loss")
    assert saved_steps(tmp_path) == ["4", "6"]


def test_sigterm_and_ctrl_c_save_first(configure, unbroken, tmp_path):
    shutil.copytree(unbroken / "corpus", tmp_path / "corpus")
    for step, number in ((1, signal.SIGTERM), (3, signal.SIGINT)):
        with pytest.raises(Interrupted) as stop:
            train(configure(), signal_at("Training", step, number))
        assert (stop.value.signal, saved_steps(tmp_path)[-1]) == (number, str(step))
    train(configure())
    assert head_bytes(tmp_path) == head_bytes(unbroken)


def test_a_second_ctrl_c_does_not_wait(capfd):
    before = signal.getsignal(signal.SIGINT)
    with Interrupts().handled() as interrupts:
        interrupts.deferred = True
        signal.raise_signal(signal.SIGINT)
        assert interrupts.agreed() == signal.SIGINT
        assert "Stopping after this step" in capfd.readouterr().err
        with pytest.raises(Interrupted):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.slow
def test_a_run_resumes_on_another_number_of_devices(configure, unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    for lost in ("checkpoints/6", "head"):
        shutil.rmtree(tmp_path / lost)
    train(configure("mesh=data=2,model=2"))
    assert metrics_of(tmp_path, "loss") == pytest.approx(metrics_of(unbroken, "loss"), rel=1e-5)
    assert_close_heads(tmp_path, unbroken)


@pytest.mark.slow
def test_two_hosts_give_the_run_of_one_and_a_signal_to_either_stops_both(
    tiny_run, unbroken, tmp_path
):
    saved = on_two_hosts("terminated", [*tiny_run, f"output_dir={tmp_path}"])
    assert saved == [(0, "2 3")] * 2
    assert shards_of(tmp_path) == shards_of(unbroken)
    assert metrics_of(tmp_path, "loss") == pytest.approx(metrics_of(unbroken, "loss"), rel=1e-5)
    assert_close_heads(tmp_path, unbroken)


def test_a_refusal_on_the_first_host_stops_the_second(tiny_run, configure, tmp_path):
    with RunFolder(configure()).claimed():
        first, second = on_two_hosts("none", [*tiny_run, f"output_dir={tmp_path}"])
    assert first == (1, str(in_use(tmp_path)))
    assert second == (1, "Host 0 has stopped. Its log says why.")


@pytest.mark.slow
def test_a_killed_run_resumes_from_a_bucket(tiny_run, unbroken, tmp_path):
    pytest.importorskip("gcsfs")
    (tmp_path / "bucket").mkdir()
    settings, folder = [*tiny_run, "output_dir=gs://bucket/run"], tmp_path / "bucket" / "run"
    with serve_gcs(tmp_path) as stand_in:
        assert run_into("killed in training", settings, **stand_in) == -signal.SIGKILL
        assert (folder / "run.lease").exists()
        # An upload that was cut short: a bucket has no rename, so it has its final name.
        (folder / "checkpoints" / "4").mkdir()
        (folder / "checkpoints" / "4" / "_CHECKPOINT_METADATA").write_text("{}")
        assert run_into("none", settings, **stand_in) == 0
    assert head_bytes(folder) == head_bytes(unbroken)
    assert metrics_of(folder, "loss") == metrics_of(unbroken, "loss")
    assert not (folder / "run.lease").exists()
