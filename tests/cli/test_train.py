"""The commands around a run. Runs themselves are tested in tests/training."""

import shlex
import signal
import sys
from pathlib import Path

import pytest

from specformer_jax import Engine
from specformer_jax.drafters.formats.head import Head
from specformer_jax.training import run
from specformer_jax.training.config import load_train_config
from specformer_jax.training.interrupts import Interrupted


@pytest.fixture(autouse=True)
def config(tmp_path):
    (tmp_path / "run.yaml").write_text("output_dir: runs/first\n")


@pytest.mark.parametrize(
    ("program", "decode"), [("specformer", "specformer decode"), ("train.py", "python decode.py")]
)
def test_train_ends_with_a_command_to_paste(specformer, monkeypatch, program, decode):
    def train(config, progress):
        progress("Training", 3, config.train.steps)
        return run.TrainResult(f"{config.output_dir}/head", config.train.steps, 1.5)

    monkeypatch.setattr(run, "train", train)
    monkeypatch.setattr(sys, "argv", [program])
    result = specformer("train", "--config", "run.yaml", "train.steps=9", "output_dir=my $run")
    assert result.code == 0
    assert "Training: 3/9" in result.stderr and "1.50 tokens a step" in result.stderr
    assert shlex.split(result.stdout)[:4] == [*decode.split(), "--head", "my $run/head"]


@pytest.mark.parametrize("command", ["train", "distill"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_with_its_code_and_how_to_resume(specformer, monkeypatch, command, number):
    def interrupted(config, progress):
        raise Interrupted(number)

    monkeypatch.setattr(run, command, interrupted)
    result = specformer(command, "--config", "run.yaml")
    assert result.code == 128 + number
    assert "same command resumes" in result.last_line


def test_a_misspelt_key_is_refused_before_anything_is_written(specformer):
    result = specformer("train", "--config", "run.yaml", "train.step=9")
    assert result.code == 1 and "train.steps" in result.last_line
    assert not Path("runs").exists()


def test_the_command_that_decode_suggests_needs_no_config(
    specformer, tiny_model, monkeypatch, caplog
):
    with caplog.at_level("INFO"):
        Engine.load(tiny_model)
    configs = []
    monkeypatch.setattr(
        run, "train", lambda config, _: configs.append(config) or run.TrainResult("head", 1, 1.5)
    )
    assert specformer(*shlex.split(caplog.text.partition("run: specformer ")[2])).code == 0
    assert (configs[0].model, configs[0].data.answer_tokens) == (str(tiny_model), 100_000)


def test_a_run_from_the_shipped_head_takes_its_keys():
    config = load_train_config(None, ["output_dir=run", "train.init_from=shipped"])
    assert config.head == Head.load("shipped").settings
    assert config.head.vocabulary == 8192
