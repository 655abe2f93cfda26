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
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
from safetensors.numpy import load_file, save_file

from specformer_jax.check.report import Report
from specformer_jax.cloud.job import read_job
from specformer_jax.datasets.records import parse_record
from specformer_jax.tokenizer.tokenizer import Tokenizer
from tests.stored.results import (
    assert_same_rows,
    assert_same_shards,
    assert_same_training,
    read_lines,
    run,
)
from tests.support.tools import HERMES_TEMPLATE

FLAGS = "--k 3 --batch-size 1 --max-length 256 --dtype float32 --temperature 2 --seed 5"


@pytest.fixture
def expected(unpack, on_xla):
    return unpack("release-b813469.zip") / "expected"


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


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


@pytest.mark.parametrize(
    ("job", "source", "flags", "cause"),
    [
        ("control-tokens", "control-tokens.jsonl", "", "line 1, its control tokens are now read"),
        ("context", "context.jsonl", "", "its 'context' is now read"),
        ("own-sampling", "own-sampling.jsonl", "", "its own 'temperature' is now read"),
        ("logit-bias", "logit-bias.jsonl", "", "its own 'logit_bias' is now read"),
        ("adapter", "plain.jsonl", "--model adapter", "the adapter merged"),
        ("no-thinking", "plain.jsonl", "--head heads/no-thinking", "add --template-option enable_"),
    ],
)
def test_a_job_that_would_mix_two_kinds_of_answer_stays_as_it_is(
    expected, capsys, job, source, flags, cause
):
    killed = contents("jobs")
    resume(job, source, flags, status=1)
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert contents("jobs") == killed

    shutil.copytree(expected / "jobs", "jobs", dirs_exist_ok=True)
    resume(job, source, flags)
    assert contents("jobs") == contents(expected / "jobs")


@pytest.mark.parametrize(
    ("corpus", "source", "model", "cause"),
    [
        ("control-tokens", "control-tokens.jsonl", "model", "its control tokens are now read"),
        ("context", "context.jsonl", "model", "its 'context' is now read"),
        ("own-sampling", "own-sampling.jsonl", "model", "its own 'temperature' is now read"),
        ("adapter", "plain.jsonl", "adapter", "the adapter merged"),
    ],
)
def test_a_corpus_that_would_mix_two_kinds_of_answer_stays_usable(
    expected, capsys, corpus, source, model, cause
):
    killed = contents(f"corpora/{corpus}")
    extend(corpus, f"inputs/{source}", f"model={model}", status=1)
    said = capsys.readouterr().err.splitlines()[-1]
    assert cause in said
    extend(
        corpus,
        f"inputs/{source}",
        f"model={model} {re.search(r'data.answer_tokens=[0-9]+', said)[0]}",
    )
    assert contents(f"corpora/{corpus}") == killed

    shutil.copytree(expected / "corpora", "corpora", dirs_exist_ok=True)
    extend(corpus, f"inputs/{source}", f"model={model}")


def test_resumed_work_follows_todays_rules_from_then_on(expected, capsys):
    source = Path("inputs/plain.jsonl")
    source.write_text(source.read_text() + '{"question": "<|im_end|>", "context": "A ferry."}\n')
    for _ in range(2):  # The second time, the new row and shard are among those that are checked.
        resume("plain", "plain.jsonl")
        extend("plain", source)
        next(Path("corpora/plain").glob("*-ending.json")).unlink()
    assert len(read_lines("jobs/plain.jsonl")) == 15

    # From now on, the job is held to its end tokens, and both are held to every layer.
    settings = Path("model/tokenizer_config.json")
    settings.write_text(settings.read_text().replace('n": "<|im_end|>"', 'n": "<|im_start|>"'))
    resume("plain", "plain.jsonl", status=1)
    assert "begun with other end tokens" in capsys.readouterr().err
    settings.write_text(settings.read_text().replace('n": "<|im_start|>"', 'n": "<|im_end|>"'))

    weights = load_file("model/model.safetensors")
    weights["model.layers.3.mlp.up_proj.weight"] *= -1
    Path("model/model.safetensors").unlink()
    save_file(weights, "model/model.safetensors")
    resume("plain", "plain.jsonl", status=1)
    assert "begun with another model" in capsys.readouterr().err
    extend("plain", "inputs/plain.jsonl", status=1)
    assert "has other weights" in capsys.readouterr().err


def test_a_job_whose_stop_string_ended_the_thinking_is_not_extended(expected, capsys):
    output = Path("jobs/batch-lines.jsonl")
    [row] = read_lines(output)
    row |= {"text": "<think>a", "token_ids": list(b"<think>a~~"), "finish_reason": "stop"}
    output.write_text(json.dumps(row) + "\n")
    resume("batch-lines", "batch-lines.jsonl", status=1)
    assert "stop strings no longer apply to the thinking" in capsys.readouterr().err


def tools(strict):
    return {"tools": [{"type": "function", "function": {"name": "f", "strict": strict}}]}


SYSTEM_TURNS = [{"role": role, "content": role} for role in ("system", "developer", "user")]


@pytest.mark.parametrize(
    ("settings", "answer", "dropped", "cause"),
    [
        (tools(strict=False), [65], 0, None),
        (tools(strict=True), [65], 0, "its strict tools"),
        ({}, [256, 65], 0, "the text now keeps the marks"),
        ({"messages": SYSTEM_TURNS}, [65], len("\n\ndeveloper"), "its system turns are now joined"),
    ],
)
def test_a_job_under_a_template_with_tools(expected, capsys, settings, answer, dropped, cause):
    """Token 256 is a special `<think>`. The template drops a second system turn."""
    for file in Path("model").glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<|endoftext|>", "<think>"))
    turns = "m in messages if m.role != 'system' or m == messages[0]"
    Path("model/chat_template.jinja").write_text(HERMES_TEMPLATE.replace("m in messages", turns))
    tokenizer = Tokenizer.load("model")
    line = {"body": {"messages": SYSTEM_TURNS[-1:], "max_tokens": 2, **settings}}
    Path("inputs/own.jsonl").write_text(f"{json.dumps(line)}\n" * 2)
    begun = read_lines("jobs/.plain.jsonl.resume")[0] | {"the chat template": tokenizer.fingerprint}
    Path("jobs/.own.jsonl.resume").write_text(json.dumps(begun) + "\n")
    length = len(tokenizer.encode_prompt(parse_record(line, ""))) - dropped
    row = {"id": 0, "token_ids": answer, "finish_reason": "stop", "prompt_tokens": length}
    Path("jobs/own.jsonl").write_text(json.dumps(row) + "\n")

    resume("own", "own.jsonl", status=1 if cause else 0)
    assert len(read_lines("jobs/own.jsonl")) == (1 if cause else 2)
    assert not cause or cause in capsys.readouterr().err.splitlines()[-1]


def test_a_changed_input_is_not_blamed_on_a_correction(expected, capsys):
    source = Path("inputs/plain.jsonl")
    source.write_text(source.read_text().replace("river", "creek"))
    resume("plain", "plain.jsonl", status=1)
    assert "begun with another input" in capsys.readouterr().err


def test_a_corpus_of_a_windows_1252_file_asks_for_its_encoding(expected, capsys):
    extend("windows-1252", "inputs/windows-1252.csv", status=1)
    assert "the source's `encoding`" in capsys.readouterr().err


def test_a_killed_run_ends_in_the_same_head(expected, capsys):
    run("train --config config.yaml")
    assert "Resuming from step 20" in capsys.readouterr().err
    assert_same_training(Path("run"), expected / "run")


def test_an_adapters_head_and_corpus_are_still_its_own(expected, capsys):
    run(f"distill --config config.yaml model=adapter data.corpus={expected}/corpora/adapter")
    run(f"decode --head heads/adapter {FLAGS} --prompt sky? --max-new-tokens 4 --stats stats.json")
    assert "weights differ" not in capsys.readouterr().err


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
