import contextlib
import io
import logging
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import jax.numpy as jnp
import pytest

from specformer_jax import Engine


def fail_while_loading(specformer, monkeypatch, failure):
    monkeypatch.setattr(Engine, "load", lambda *_, **__: failure())
    return specformer("decode", "--prompt", "Hi")


def press_ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("failure", "code", "message"),
    [
        (press_ctrl_c, 130, "Interrupted."),
        (lambda: jnp.zeros(2**58, jnp.int8).block_until_ready(), 1, "device ran out of memory"),
        (lambda: bytearray(2**58), 1, "machine ran out of memory"),
    ],
)
def test_a_failure_is_one_line(specformer, monkeypatch, failure, code, message):
    result = fail_while_loading(specformer, monkeypatch, failure)
    assert (result.code, result.stderr.count("\n")) == (code, 1)
    assert message in result.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="Only Linux has an always full disk.")
@pytest.mark.parametrize("flag", ["--output", "--stats"])
def test_a_full_disk_is_one_line(decode, flag):
    result = decode("--prompt", "Hi", "--max-new-tokens", 2, flag, "/dev/full")
    assert result.code == 1 and "Free some" in result.last_line


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="Only Linux has an always full disk.")
@pytest.mark.parametrize("command", ["--help", "distill --config run.yaml"])
def test_a_full_stdout_is_one_line(specformer, monkeypatch, command):
    Path("run.yaml").write_text("output_dir: run\n")
    monkeypatch.setattr("specformer_jax.training.run.distill", lambda *_: None)
    with Path("/dev/full").open("w") as full, contextlib.redirect_stdout(full):
        result = specformer(*command.split())
    assert result.code == 1 and "Free some" in result.last_line


def test_what_stdout_cannot_encode_is_spelled_out(specformer, monkeypatch):
    Path("run.yaml").write_text("output_dir: run\n")
    monkeypatch.setattr("specformer_jax.training.run.distill", lambda *_: None)
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as stdout:
        assert specformer("distill", "--config", "run.yaml", "output_dir=caf\u00e9").code == 0
    assert stdout.buffer.getvalue().endswith(b"caf\\xe9'\n")


def test_our_own_faults_keep_their_traceback(specformer, monkeypatch):
    with pytest.raises(ValueError, match="invalid literal"):
        fail_while_loading(specformer, monkeypatch, lambda: int("x"))


def test_notices_are_plain_lines(specformer, monkeypatch):
    def notice():
        logging.getLogger("specformer_jax.anything").info("Read %s.", "[bold]a[/x] :smile:")
        press_ctrl_c()

    result = fail_while_loading(specformer, monkeypatch, notice)
    assert result.stderr.splitlines()[0] == "Read [bold]a[/x] :smile:."


def test_the_version_is_the_packages(specformer):
    version = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert specformer("--version") == (0, f"specformer-jax {version['version']}\n", "")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "specformer_jax", "decode", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--compare" in result.stdout and "typer" in imported
    assert not imported & {"jax", "numpy", "transformers", "fastapi", "pyarrow"}


def test_matplotlib_says_nothing_of_a_cache_that_it_cannot_write(tmp_path):
    (tmp_path / "file").touch()
    variables = os.environ | {"MPLCONFIGDIR": str(tmp_path / "file" / "cache")}
    script = "from specformer_jax.cli.failures import explain_failures\n"
    script += "with explain_failures(): import matplotlib; matplotlib.get_cachedir()"
    result = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
