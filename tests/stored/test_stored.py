"""What users stored with a release still opens. An archive is never made again: add another.

Each holds a tiny model, prompts, a config, its finished run without the last checkpoint, and the
answers that `decode` wrote with that run's head.
"""

import shutil
from pathlib import Path

import pytest

from specformer_jax.cli.app import main
from tests.support.runs import assert_close_heads, metrics_of

ARCHIVES = sorted(Path(__file__).parent.glob("*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def stored(request, tmp_path, monkeypatch):
    """Works in one copy, and gives another to compare with."""
    for name in ("working", "stored"):
        shutil.unpack_archive(request.param, tmp_path / name)
    monkeypatch.chdir(tmp_path / "working")
    return tmp_path / "stored"


def run(command):
    with pytest.raises(SystemExit) as ending:
        main(command.split())
    assert not ending.value.code


def test_the_config_corpus_and_checkpoint_end_in_the_same_head(stored, capsys):
    shutil.rmtree("run/head")
    run("train --config config.yaml")
    assert "Resuming from step 2" in capsys.readouterr().err
    losses = metrics_of(Path("run"), "loss")
    assert losses == pytest.approx(metrics_of(stored / "run", "loss"), rel=1e-3)
    assert_close_heads(Path("run"), stored / "run")


def test_the_head_completes_the_answers(stored):
    answers = Path("answers.jsonl")
    answers.write_text("".join(answers.read_text().splitlines(keepends=True)[:-1]))
    flags = "--model model --head run/head --input prompts.txt --max-new-tokens 12 --k 2"
    run(f"decode {flags} --dtype float32 --output answers.jsonl --resume")
    assert answers.read_text() == (stored / "answers.jsonl").read_text()
