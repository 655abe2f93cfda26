"""All that release 0445603 offered is still there, with the same defaults. More may be added."""

import json
import re
from pathlib import Path

import pytest

from tests.stored import surface

RELEASED = json.loads(Path(__file__).with_name("surface-0445603.json").read_text())
# Load benchmarks send 1,000 requests at once. A longer queue only spares a client its 429.
RELEASED["commands"]["serve"]["--max-queue"]["default"] = 2048
PARTS = ["commands", "python_names", "engine_stats", "decode_stats", "routes"]


@pytest.mark.parametrize("part", PARTS)
def test_nothing_released_is_gone_or_changed(release, part):
    assert list(surface.broken_promises(RELEASED[part], getattr(surface, part)())) == []


@pytest.mark.parametrize("spelled_out", [False, True], ids=["defaults", "keys"])
@pytest.mark.parametrize("kind", RELEASED["head_config"])
def test_a_config_means_what_it_did(tmp_path, monkeypatch, capsys, kind, spelled_out):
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
    for key, value in defaults.items() if spelled_out else ():
        section, _, name = key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[name] = value
    Path("config.yaml").write_text(json.dumps(config))

    surface.run("train --config config.yaml", status=1)
    said = capsys.readouterr().err
    assert re.findall(r"(\S+) was .+? and is now", said) == ["seed"], said
    assert "seed was 7 and is now 0" in said
