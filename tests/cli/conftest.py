import functools
import json
from typing import NamedTuple

import pytest

from specformer_jax import Engine
from specformer_jax.cli import main
from specformer_jax.engine.speculation.memory import Sharing


class Outcome(NamedTuple):
    code: int
    stdout: str
    stderr: str

    @property
    def last_line(self):
        return self.stderr.splitlines()[-1]


@pytest.fixture
def specformer(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def loaded_engines():
    return {}


@pytest.fixture
def on_tiny_model(specformer, tiny_model, loaded_engines, monkeypatch):
    """Runs a command on the tiny model. Equal flags share an engine, and so its programs."""
    load = Engine.load

    def load_once(*arguments, **options):
        key = repr((arguments, options))
        if key not in loaded_engines:
            loaded_engines[key] = load(*arguments, **options)
            loaded_engines[key].core.sharing = Sharing.NONE  # So no test sees another's answers.
        return loaded_engines[key]

    monkeypatch.setattr(Engine, "load", load_once)
    flags = ["--model", tiny_model, "--head", "lookup", "--k", 2, "--batch-size", 4]
    return lambda command, *arguments: specformer(command, *flags, "--max-length", 200, *arguments)


@pytest.fixture
def decode(on_tiny_model):
    return functools.partial(on_tiny_model, "decode")


@pytest.fixture
def engine(on_tiny_model, tiny_model):
    """The one that those commands use."""
    settings = {"draft_budget": None, "draft_model": None, "batch_size": 4, "max_length": 200}
    settings |= {"dtype": None, "mesh": None, "template_options": {}, "revision": None}
    return Engine.load(str(tiny_model), "lookup", k=2, **settings)


@pytest.fixture
def prompts(tmp_path):
    """Ten records in prompts.jsonl. The second is slow, so later ones finish before it."""
    records = [
        {"prompt": f"Question number {i}?", "max_new_tokens": 120 if i == 1 else 3 + i % 3}
        for i in range(10)
    ]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return records
