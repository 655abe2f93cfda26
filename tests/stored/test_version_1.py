"""`version-1.zip` holds a tiny model, prompts, a config, its finished run without the last
checkpoint, and the answers that `decode` wrote with that run's head.
"""

import shutil
from pathlib import Path

import pytest

from tests.stored.results import assert_same_training, run


@pytest.fixture
def stored(unpack):
    return unpack("version-1.zip")


def test_the_config_corpus_and_checkpoint_end_in_the_same_head(stored, capsys):
    shutil.rmtree("run/head")
    run("train --config config.yaml")
    assert "Resuming from step 2" in capsys.readouterr().err
    assert_same_training(Path("run"), stored / "run")


def test_the_head_completes_the_answers(stored):
    answers = Path("answers.jsonl")
    answers.write_text("".join(answers.read_text().splitlines(keepends=True)[:-1]))
    flags = "--model model --head run/head --input prompts.txt --max-new-tokens 12 --k 2"
    run(f"decode {flags} --dtype float32 --output answers.jsonl --resume")
    assert answers.read_text() == (stored / "answers.jsonl").read_text()
