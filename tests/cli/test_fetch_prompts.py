import functools
import hashlib
import http.server
import json
import threading
from pathlib import Path

import pytest

from specformer_jax.datasets import public_prompts
from specformer_jax.datasets.public_prompts import PinnedFile

WORDS = "one two three four five six seven eight nine ten"
QUESTIONS = [
    {"question_id": 0, "turns": ["Caf\u00e9?", f"Count: {WORDS}."]},
    {"question_id": 1, "turns": ["An odd row."]},
    {"question_id": 2, "turns": ["Why?"]},
]
NINE_SHARED = {"instruction": WORDS.replace("ten", "zero"), "input": "", "response": WORDS}
TEN_SHARED = {"instruction": "Say ONE, two, three", "input": WORDS[14:], "response": ""}
TASK = {"id": 1, "instruction": "Add.", "instances": [{"input": "1 2", "output": "3"}, {}]}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def fetch(specformer, tmp_path, monkeypatch):
    """Fetches made-up sources from a server on this machine."""

    def source(name, text):
        (tmp_path / "site" / name).write_text(text)
        return PinnedFile(name, hashlib.sha256(text.encode()).hexdigest())

    (tmp_path / "site").mkdir()
    evaluation = {"eval/a.jsonl": source("a.jsonl", lines(QUESTIONS))}
    training = {
        "prompts/b.json": [source("b.json", json.dumps([TEN_SHARED, NINE_SHARED]))],
        "prompts/c.jsonl": [source("c.jsonl", lines([TASK, {"question": WORDS}]))],
    }
    monkeypatch.setattr(public_prompts, "EVALUATION", evaluation)
    monkeypatch.setattr(public_prompts, "TRAINING", training)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        mirror = f"http://127.0.0.1:{server.server_port}/"
        yield functools.partial(specformer, "fetch-prompts", "--mirror", mirror)
        server.shutdown()


def test_even_rows_are_for_evaluation_and_training_shares_no_ten_words_with_them(fetch):
    assert fetch("--output", "data").code == 0
    assert Path("data/eval/a.jsonl").read_text() == lines([QUESTIONS[0], QUESTIONS[2]])
    assert json.loads(Path("data/prompts/b.json").read_text()) == [NINE_SHARED]
    first_instance = {"instruction": "Add.", "input": "1 2", "output": "3"}
    assert Path("data/prompts/c.jsonl").read_text() == lines([first_instance])


def test_it_can_be_run_again_and_replaces_nothing_else_unasked(fetch):
    assert (fetch().code, fetch().code) == (0, 0)
    Path("prompts/c.jsonl").write_text("mine")
    assert "--overwrite" in fetch().last_line and Path("prompts/c.jsonl").read_text() == "mine"
    assert fetch("--overwrite").code == 0 and "Add." in Path("prompts/c.jsonl").read_text()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(Path.unlink, "404"), (lambda path: path.write_text("[]"), "checksum")],
)
def test_a_bad_source_leaves_nothing_written(fetch, spoil, message):
    spoil(Path("site/b.json"))
    result = fetch()
    assert result.code == 1 and "b.json" in result.last_line and message in result.last_line
    assert not Path("eval").exists()
