"""The commands around a run. Runs themselves are tested in tests/training."""

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from specformer_jax import Engine, SpecformerError
from specformer_jax.bench.limits import Limits
from specformer_jax.drafters.formats.head import Head
from specformer_jax.drafters.registry import KINDS
from specformer_jax.training import run
from specformer_jax.training.config import TrainConfig, load_train_config
from specformer_jax.training.interrupts import Interrupted
from specformer_jax.training.planning.growth import Growth
from tests.support.comparisons import comparison_of
from tests.support.corpora import QUESTIONS, write_records
from tests.support.runs import ROOT, head_bytes


@pytest.fixture(autouse=True)
def config(tmp_path):
    (tmp_path / "run.yaml").write_text("output_dir: runs/first\n")


@pytest.mark.parametrize(
    ("program", "decode"),
    [
        ("specformer train", "specformer decode"),
        ("specformer_jax/__main__.py train", "specformer decode"),
        ("train.py", "python decode.py"),
        ("examples/mine.py train", "python examples/mine.py decode"),
    ],
)
def test_train_ends_with_a_command_to_paste(specformer, monkeypatch, program, decode):
    def train(config, progress):
        progress("Training", 3, config.train.steps)
        growth = Growth(f"{config.output_dir}/grow.yaml", needs_prompts=False)
        head, steps = f"{config.output_dir}/head", config.train.steps
        return run.TrainResult(head, steps, None, comparison_of(1.2, 2), growth=growth)

    monkeypatch.setattr(run, "train", train)
    monkeypatch.setattr(sys, "argv", program.split())
    result = specformer("train", "--config", "run.yaml", "train.steps=9", "output_dir=my $run")
    assert result.code == 0
    assert "Training: 3/9" in result.stderr
    assert re.search(
        r"this head +\| 1.20 ± 0.02 .*\n.*shipped head \(default\) +\| 2.00", result.stderr
    )
    assert "This head is slower than the shipped head" in result.stderr
    assert f"{decode.replace('decode', 'train')} --config 'my $run/grow.yaml'" in result.stderr
    assert max(map(len, result.stderr.splitlines())) <= 80
    assert result.stdout.startswith(f"{decode} --head 'my $run/head' ")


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
        run, "train", lambda config, _: configs.append(config) or run.TrainResult("head", 1)
    )
    assert specformer(*shlex.split(caplog.text.partition("run: specformer ")[2])).code == 0
    assert (configs[0].model, configs[0].data.answer_tokens) == (str(tiny_model), 100_000)


def test_a_run_from_the_shipped_head_takes_its_keys():
    config = load_train_config(None, ["output_dir=run", "train.init_from=shipped"])
    assert config.head == Head.load("shipped").settings
    assert config.head.vocabulary == 8192


def test_the_help_lists_every_key_and_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "train.py", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    config = load_train_config(None, ["output_dir=run"])
    keys = {*TrainConfig.model_fields, *KINDS} - {"data", "head", "train"}
    keys |= {key for section in (config.data, config.head, config.train) for key, _ in section}
    assert keys - set(re.findall(r"[\w-]+", result.stdout)) == set()
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert not re.search(r"\| +(jax|numpy)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("flags", [["--config", "run.yaml"], []])
def test_a_dry_run_prints_the_plan_and_writes_nothing(specformer, tiny_model, monkeypatch, flags):
    def minutes(flops):
        monkeypatch.setattr(
            "specformer_jax.cli.train_plan.measure_limits", lambda _: Limits(flops, flops)
        )
        keys = f"model={tiny_model}", "output_dir=runs/first", "data.answer_tokens=5000"
        shards = "data.shard_prompts=20", "data.max_new_tokens=200"
        plan = specformer("train", "--dry-run", *flags, *keys, *shards).stdout
        assert re.search(r"Corpus +5,000 answer tokens, and about 7,000 once", plan)
        assert re.search(r"Memory +[\d.]+ GB per device \(modelled\)", plan)
        assert ("vocabulary: 4096" in plan) == (not flags)
        return int(re.search(r"Time +(\d+) min \(modelled\)", plan)[1])

    assert minutes(2e7) == pytest.approx(2 * minutes(4e7), abs=1)
    assert [path.name for path in Path().iterdir()] == ["run.yaml"]


def test_a_dry_run_counts_the_prompts_and_sizes_the_run_by_them(
    specformer, tiny_model, monkeypatch
):
    monkeypatch.setattr("specformer_jax.cli.train_plan.measure_limits", lambda _: Limits(1e9, 1e9))
    source = f"data.sources={write_records(Path(), QUESTIONS * 2)}"
    keys = f"model={tiny_model}", "output_dir=run", source, "data.max_new_tokens=10"
    plan = specformer("train", "--dry-run", *keys).stdout
    assert "14 to train on and 3 for validation" in plan and "at most 140 answer tokens" in plan
    assert "validate_every: 4\n" in plan and "Drafters" not in plan


def test_a_dry_run_fits_the_corpus_to_a_time(specformer, tiny_model, monkeypatch):
    monkeypatch.setattr("specformer_jax.cli.train_plan.measure_limits", lambda _: Limits(1e7, 1e7))
    keys = f"model={tiny_model}", "output_dir=my run"
    plan = specformer("train", "--dry-run", "--minutes", "90", *keys).stdout
    assert 75 <= int(re.search(r"Time +(\d+) min", plan)[1]) <= 90
    _, _, *again = shlex.split(plan.splitlines()[-1])
    assert plan.startswith(specformer("train", "--dry-run", *again).stdout.partition("Memory")[0])
    refusal = specformer("train", "--dry-run", "--minutes", "0.01", *keys).last_line
    shortest = re.search(r"No run .* about (\d+)\.", refusal)[1]
    assert "To start it" in specformer("train", "--dry-run", "--minutes", shortest, *keys).stdout
    for flags in (["--minutes=9"], ["--dry-run", "--minutes=nan"], ["--dry-run", "--minutes=0"]):
        assert "--minutes takes" in specformer("train", *flags, *keys).last_line


def test_a_dry_run_refuses_what_the_run_would(specformer, tiny_model):
    keys = "train", "--dry-run", f"model={tiny_model}", "output_dir=run"
    assert "missing.jsonl" in specformer(*keys, "data.sources=missing.jsonl").last_line
    assert "no head folder" in specformer(*keys, "train.init_from=/absent/head").last_line
    assert "make the head smaller" in specformer(*keys, "head.mlp_width=1000000000").last_line


def test_settings_are_saved_when_work_begins_and_not_when_refused(
    specformer, tiny_model, monkeypatch
):
    def train(config, progress):
        if config.seed:
            raise SpecformerError("Refused.")
        if config.train.steps == 0:
            return run.TrainResult("head", 0, None)
        progress("Training", 0, 1)
        raise Interrupted(signal.SIGINT)

    monkeypatch.setattr(run, "train", train)
    specformer("train", f"model={tiny_model}", "output_dir=run", "train.log_every=7")
    specformer("train", "output_dir=run", "seed=1")
    specformer("train", "output_dir=run", "train.cache_gb=3")
    saved = load_train_config("run/config.yaml")
    assert (saved.seed, saved.train.log_every, saved.train.cache_gb) == (0, 7, 3)
    specformer("train", "output_dir=run", "train.steps=0")
    assert load_train_config("run/config.yaml").train.steps == 0


@pytest.mark.slow
def test_a_run_with_no_file_leaves_a_config_that_repeats_it(specformer, tiny_model):
    keys = "data.answer_tokens=200", "data.max_new_tokens=12", "data.max_length=256", "mesh=data=1"
    first = specformer("train", f"model={tiny_model}", "output_dir=run", *keys)
    assert first.code == 0 and "tokens a step" in first.stderr
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")
    assert "Resuming from step" in specformer("train", "output_dir=run").stderr
    assert specformer("train", "--config", "run/config.yaml", "output_dir=again").code == 0
    assert head_bytes(Path("again")) == head_bytes(Path("run"))
