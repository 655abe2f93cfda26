"""`release-b813469.zip` holds what that commit wrote for a random model of eight layers.

    adapter/               a LoRA that peft saved for `model/`, whose weights are bfloat16
    heads/                 Medusa heads: plain, for the adapter, and with `enable_thinking: false`
    jobs/, corpora/        unfinished, each named for its file in `inputs/`, its head or the adapter
    corpora/finished/      what `run/` trains on
    run/                   `train`, between its saves of steps 20 and 40
    expected/              the same jobs, corpora and run at their end
    job.json, check.json   a cloud job's record, and a report that `check` had begun
    stats.json             from `decode --stats`

Unfinished work was copied while its command ran, which leaves what a kill would. Absolute paths in
records were made relative, and the report's name for the system was shortened.
"""

import json
from pathlib import Path
from unittest import mock

import pytest

from specformer_jax.check.report import Report
from specformer_jax.cloud.job import read_job
from tests.stored.results import assert_same_rows, assert_same_shards, assert_same_training, run

FLAGS = "--k 3 --batch-size 1 --max-length 256 --dtype float32 --temperature 2 --seed 5"


@pytest.fixture
def expected(unpack, on_xla):
    return unpack("release-b813469.zip") / "expected"


def resume(job, source, flags="", status=0):
    files = f"--input inputs/{source} --output jobs/{job}.jsonl --resume"
    run(f"decode --model model --head heads/medusa {FLAGS} {files} {flags}", status)


def extend(corpus, source, settings="", status=0):
    data = f"data.corpus=corpora/{corpus} data.sources=[{source}]"
    run(f"distill --config config.yaml {data} {settings}", status)


@pytest.mark.parametrize(
    ("job", "source", "flags"),
    [
        ("plain", "plain.jsonl", ""),
        ("batch-lines", "batch-lines.jsonl", ""),
        ("windows-1252", "windows-1252.csv", "--encoding cp1252"),
        (
            "no-thinking",
            "plain.jsonl",
            "--head heads/no-thinking --template-option enable_thinking=false",
        ),
    ],
)
def test_a_killed_job_ends_in_the_same_rows(expected, job, source, flags):
    """Each row's `steps` also shows that its head drafts as it did."""
    resume(job, source, flags)
    assert_same_rows(f"jobs/{job}.jsonl", expected / f"jobs/{job}.jsonl")


@pytest.mark.parametrize(
    ("corpus", "source"),
    [
        ("plain", "inputs/plain.jsonl"),
        ("batch-lines", "inputs/batch-lines.jsonl"),
        ("windows-1252", '{"path":"inputs/windows-1252.csv","encoding":"cp1252"}'),
    ],
)
def test_a_killed_corpus_ends_in_the_same_shards(expected, corpus, source):
    extend(corpus, source)
    assert_same_shards(Path("corpora", corpus), expected / "corpora" / corpus)


def test_a_corpus_of_a_windows_1252_file_asks_for_its_encoding(expected, capsys):
    extend("windows-1252", "inputs/windows-1252.csv", status=1)
    assert "the source's `encoding`" in capsys.readouterr().err


def test_a_killed_run_ends_in_the_same_head(expected, capsys):
    run("train --config config.yaml")
    assert "Resuming from step 20" in capsys.readouterr().err
    assert_same_training(Path("run"), expected / "run")


def test_an_adapters_head_and_corpus_are_still_its_own(expected, capsys):
    run(f"distill --config config.yaml model=adapter data.corpus={expected}/corpora/adapter")
    run(f"decode --head heads/adapter {FLAGS} --prompt sky? --max-new-tokens 4")
    assert "weights differ" not in capsys.readouterr().err


def test_work_begun_with_a_merged_adapter_is_kept_but_not_extended(expected, capsys):
    def files():
        paths = *Path("jobs").iterdir(), *Path("corpora/adapter").iterdir()
        return {path: path.read_bytes() for path in paths}

    before = files()
    resume("adapter", "plain.jsonl", "--model adapter", status=1)
    assert "begun with the adapter merged" in capsys.readouterr().err
    extend("adapter", "inputs/plain.jsonl", "model=adapter", status=1)
    assert "begun with the adapter merged" in capsys.readouterr().err
    assert files() == before


def test_a_cloud_jobs_record_opens(expected):
    stored = Path("job.json").read_text()
    job = read_job("gs://bucket/run", mock.Mock(read=lambda url: stored))
    assert (job.id, job.tpu, job.spot, job.prefetches) == (
        json.loads(stored)["id"],
        "v6e-8",
        True,
        True,
    )


def test_a_checks_report_is_known_as_one(expected):
    Report("check.json").finish()
    assert json.loads(Path("check.json").read_text())["verdict"] == "passed"
