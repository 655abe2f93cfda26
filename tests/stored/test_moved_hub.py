"""Jobs, corpora and runs resume on their commit after the hub's branch has moved."""

import json
import os
import shutil
from pathlib import Path

import pytest

from specformer_jax.cli.app import main
from specformer_jax.files.hub import fetch_folder
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.pin import Pin
from tests.support.adapters import write_adapter
from tests.support.checkpoints import files_of, write_tiny_model
from tests.support.stand_in_hub import stand_in_hub

NAME = "lab/tiny"
DECODE = (
    f"decode --model {NAME} --head run/head --input prompts.txt --max-new-tokens 12 --k 2 "
    "--dtype float32 --output answers.jsonl"
)
TRAIN = f"train --config config.yaml model={NAME}"
ANSWERS, JOURNAL = Path("answers.jsonl"), Path(".answers.jsonl.resume")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The first release's work, as if its model had come from the hub at `hub.first`.

    The cache also has an earlier commit with another template, and a later with other weights.
    """
    shutil.unpack_archive(Path(__file__).with_name("version-1.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    for record in map(Path, ("run/run.json", "run/corpus/corpus.json")):
        values = json.loads(record.read_text())
        values.get("settings", values)["model"] = NAME
        record.write_text(json.dumps(values))
    cache = os.environ["SPECFORMER_CACHE"]
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        monkeypatch.setenv("SPECFORMER_CACHE", cache)  # Or the kernels would be compiled again.
        hub.files, commits = files_of("model"), []
        hub.newer = files_of(write_tiny_model("newer", seed=5))
        for files in (hub.files | {"chat_template.jinja": b"old"}, hub.files, hub.newer):
            commits.append(hub.add(NAME, files))
            fetch_folder(NAME, what="model")
        hub.first = commits[1]
        yield hub


@pytest.fixture
def run(capsys):
    def run(command, code=0):
        with pytest.raises(SystemExit) as ending:
            main(command.split())
        stderr = capsys.readouterr().err
        assert (ending.value.code or 0) == code, stderr
        return stderr

    return run


@pytest.mark.parametrize("command", ["decode --prompt Hi", "serve --port 0", "bench"])
def test_each_command_asks_for_the_revision(hub, run, command):
    assert "no branch, tag or commit v9" in run(f"{command} --model {NAME} --revision v9", code=1)


def test_a_job(hub, run):
    whole = ANSWERS.read_text()

    def resume():
        ANSWERS.write_text("".join(whole.splitlines(keepends=True)[:-1]))
        run(f"{DECODE} --resume")
        assert ANSWERS.read_text() == whole

    resume()  # By its fingerprints, since it recorded no commit.
    assert json.loads(JOURNAL.read_text().splitlines()[0])["commits"] == {NAME: hub.first}
    shutil.rmtree("hub")
    resume()  # By its record, with nothing cached.
    hub.add(NAME, hub.newer, "v2")
    plain = DECODE.replace("--head run/head", "--head lookup")
    assert "it was begun with another model" in run(f"{plain} --resume --revision v2", code=1)


def test_a_run_and_its_corpus(hub, run):
    shutil.rmtree("run/head")
    assert "Resuming from step 2" in run(TRAIN)
    assert json.loads(Path("run/run.json").read_text())["commits"] == {NAME: hub.first}

    # The run's record alone brings the model back, which then writes the same corpus again.
    shutil.rmtree("hub")
    shutil.rmtree("run/corpus")
    run(TRAIN.replace("train", "distill", 1))
    assert json.loads(Path("run/corpus/corpus.json").read_text())["commits"] == {NAME: hub.first}
    assert "Resuming from step" in run(TRAIN)  # It would refuse another corpus.

    shutil.rmtree("hub")
    shared = f"{TRAIN.replace('train', 'distill', 1)} output_dir=next data.corpus=run/corpus"
    assert hub.first in run(shared)
    hub.add(NAME, hub.newer, "v2")
    assert f"Set revision to {hub.first}" in run(f"{shared} revision=v2", code=1)


def test_a_released_corpus_whose_snapshot_is_gone_asks_for_its_commit(hub, run):
    shutil.rmtree("hub")
    distill = TRAIN.replace("train", "distill", 1)
    assert "Set revision to the commit of that time" in run(distill, code=1)
    run(f"{distill} revision={hub.first}")


def test_an_adapters_base_is_pinned_too(hub):
    config = write_adapter(Path("adapter"), "newer") / "adapter_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": NAME})
    )
    begun = TargetModel.open("adapter")
    hub.add(NAME, files_of(write_tiny_model("newest", seed=6)))
    assert TargetModel.open("adapter").fingerprint != begun.fingerprint
    resumed = TargetModel.open("adapter", revision=Pin(None, begun.commits))
    assert resumed.fingerprint == begun.fingerprint


def test_a_commit_that_the_hub_has_squashed_gives_way_to_its_branch(hub):
    commit = hub.add(NAME, hub.files, "v1")
    assert TargetModel.open(NAME, revision=Pin("v1", {NAME: "0" * 40})).commits == {NAME: commit}
