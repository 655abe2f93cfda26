"""`release-0445603.zip` holds what that commit wrote for a random model of eight layers.

    heads/              one of each kind, trained for 120 steps
    unfinished-corpus/  `distill`, killed before its third shard was in place
    run/                `train` on `corpus/`, killed inside its save of step 400
    job.jsonl           a sampled `decode`, killed while finished rows waited in its journal
    expected/           each head's answers, and the same run and job left alone

Every kill was a SIGKILL. The one edit: absolute paths in records were made relative.
"""

import json
from pathlib import Path

import pytest

from tests.stored.results import (
    assert_same_rows,
    assert_same_shards,
    assert_same_training,
    read_lines,
    run,
)

# One shape for most commands, so that they share their compiled programs.
ENGINE = "--k 3 --batch-size 1 --max-length 256 --dtype float32"
SAMPLING = "--max-new-tokens 160 --temperature 2 --seed 5"
# Each takes over ten seconds to compile, where medusa shares its programs with other tests.
SLOW_HEADS = ["specformer-plus", "specformer", "hass", "eagle3", "eagle3-copy"]
HEADS = ["medusa", *(pytest.param(head, marks=pytest.mark.slow) for head in SLOW_HEADS)]
FILTERS = "--top-k 40 --top-p 0.95 --min-p 0.01 --repetition-penalty 1.1 --stop ~~"


@pytest.fixture
def release(unpack, on_xla):
    return unpack("release-0445603.zip")


@pytest.mark.parametrize("head", HEADS)
def test_a_head_drafts_as_it_did(release, head):
    """Any drafts give the same tokens, so it is each row's `steps` that shows a misread head."""
    run(f"decode --head heads/{head} {ENGINE} {SAMPLING} --input six.txt --output out.jsonl")
    assert_same_rows("out.jsonl", release / f"expected/{head}.jsonl")


def test_an_unfinished_corpus_gains_only_the_missing_shards(release):
    corpus = Path("unfinished-corpus")
    kept = {path: path.stat().st_mtime_ns for path in corpus.glob("*.safetensors")}
    run(f"distill --config config.yaml data.corpus={corpus} data.batch_size=1")
    assert {path: path.stat().st_mtime_ns for path in kept} == kept
    assert_same_shards(corpus, release / "corpus")


def test_a_run_killed_in_a_save_resumes_from_the_save_before(release, capsys):
    """Its config leaves how often it logs, validates and saves to the defaults."""
    run("train --config config.yaml")
    assert "Resuming from step 200" in capsys.readouterr().err
    assert_same_training(Path("run"), release / "expected/run")
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["400", "410"]


def test_a_killed_job_decodes_only_the_rows_that_it_lacks(release):
    written = len(read_lines("job.jsonl"))
    journal = read_lines(".job.jsonl.resume")
    waiting = sum("row" in entry and entry["index"] >= written for entry in journal)
    files = "--input job-prompts.jsonl --output job.jsonl --stats stats.json"
    run(f"decode --head heads/medusa {ENGINE} {SAMPLING} {FILTERS} {files} --resume")
    assert_same_rows("job.jsonl", release / "expected/job.jsonl")
    decoded = json.loads(Path("stats.json").read_text())["rows"]
    assert decoded == len(read_lines("job.jsonl")) - written - waiting


def test_a_killed_job_goes_on_ignoring_what_its_batch_lines_set(release, capsys):
    """The release read a line's prompt alone, so these lines gave the same job."""
    settings = {"frequency_penalty": 2, "response_format": {"type": "json_object"}}
    lines = [
        {"id": record.pop("id"), "body": record | settings}
        for record in read_lines("job-prompts.jsonl")
    ]
    Path("lines.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    files = "--input lines.jsonl --output job.jsonl"
    run(f"decode --head heads/medusa {ENGINE} {SAMPLING} {FILTERS} {files} --resume")
    assert_same_rows("job.jsonl", release / "expected/job.jsonl")
    assert "frequency_penalty" in capsys.readouterr().err
