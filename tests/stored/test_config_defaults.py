"""A config of release 0445603 keeps the defaults of that release."""

import json
import re
from pathlib import Path

import pytest

from tests.stored.results import run

RELEASED = json.loads(Path(__file__).with_name("config-defaults-0445603.json").read_text())


@pytest.mark.parametrize("written_out", [False, True], ids=["defaults", "keys"])
@pytest.mark.parametrize("kind", RELEASED["head_config"])
def test_a_config_means_what_it_did(tmp_path, monkeypatch, capsys, kind, written_out):
    """`train` refuses a begun run, before any work, with each key that differs from its record.

    Here the record has the released defaults, so only the seed should be named.
    """
    monkeypatch.chdir(tmp_path)
    defaults = RELEASED["config"] | RELEASED["head_config"][kind]
    Path("run/head").mkdir(parents=True)
    record = {"format_version": 1, "corpus": "", "settings": defaults | {"seed": 7}}
    Path("run/run.json").write_text(json.dumps(record))

    Path("prompts.txt").write_text("Why is the sky blue?\n")
    config = {"output_dir": "run", "data": {"sources": ["prompts.txt"]}}
    if kind != "specformer-plus":
        config["head"] = {"kind": kind}
    for key, value in defaults.items() if written_out else ():
        section, _, name = key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[name] = value
    Path("config.yaml").write_text(json.dumps(config))

    run("train --config config.yaml", status=1)
    said = capsys.readouterr().err
    assert re.findall(r"(\S+) was .+? and is now", said) == ["seed"], said
    assert "seed was 7 and is now 0" in said
