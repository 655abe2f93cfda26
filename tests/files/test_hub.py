import io
import json
import logging
import os
import shutil
import threading
import time

import numpy as np
import pytest
from huggingface_hub import HfApi, constants
from safetensors.numpy import save as safetensors_bytes

from specformer_jax.errors import SpecformerError
from specformer_jax.files import snapshots
from specformer_jax.files.hub import fetch_folder
from tests.support.prompt_files import save
from tests.support.stand_in_bucket import serve_buckets_from
from tests.support.stand_in_hub import stand_in_hub

WEIGHTS = safetensors_bytes({"w": np.zeros(100, np.float32)})
WANTED = {"config.json": b"{}", "chat_template.jinja": b"x", "model.safetensors": WEIGHTS}
UNWANTED = {"pytorch_model.bin": b"1", "modeling.py": b"2", "onnx/config.json": b"3"}
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
INDEX = json.dumps({"weight_map": {"w": "1.safetensors", "v": "2.safetensors"}})


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The client waits between retries.
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.add("lab/tiny", {**WANTED, **UNWANTED})
        yield hub


def fetch(name, what="model", **options):
    return fetch_folder(str(name), what=what, **options)


def names(folder):
    return {path.name for path in folder.iterdir()}


def fill(folder, files):
    for name, content in files.items():
        save(folder / name, content)
    return folder


def test_only_safe_files_are_downloaded_and_weights_only_if_asked():
    assert names(fetch("lab/tiny", weights=False)) == set(WANTED) - {"model.safetensors"}
    assert names(fetch("lab/tiny")) == set(WANTED)


def test_further_chat_templates_are_downloaded(hub):
    hub.add("lab/tools", {**WANTED, **UNWANTED, TOOL_TEMPLATE: b"y"})
    folder = fetch("lab/tools")
    assert (folder / TOOL_TEMPLATE).read_bytes() == b"y"
    assert not (folder / "onnx").exists()


def test_further_chat_templates_come_and_go_with_the_buckets(tmp_path, monkeypatch):
    serve_buckets_from(monkeypatch, tmp_path)
    remote = fill(tmp_path / "bucket/model", {**WANTED, TOOL_TEMPLATE: b"y"})
    assert (fetch("gs://bucket/model") / TOOL_TEMPLATE).read_bytes() == b"y"
    shutil.rmtree((remote / TOOL_TEMPLATE).parent)
    assert not (fetch("gs://bucket/model") / TOOL_TEMPLATE).exists()


def test_a_current_snapshot_costs_one_request_and_a_commit_none(hub):
    folder = fetch("lab/tiny")
    hub.requests.clear()
    assert fetch("lab/tiny", revision=folder.name) == folder
    assert hub.requests == []
    assert fetch("lab/tiny") == folder
    assert len(hub.requests) == 1


@pytest.mark.parametrize("branch", [None, "refs/pr/1"])
def test_a_branch_is_followed_online_and_remembered_offline(hub, branch):
    for template in (b"first", b"second"):
        commit = hub.add("lab/tiny", {**WANTED, "chat_template.jinja": template}, branch or "main")
        folder = fetch("lab/tiny", revision=branch)
        assert (folder.name, (folder / "chat_template.jinja").read_bytes()) == (commit, template)
    hub.stop()
    assert fetch("lab/tiny", revision=branch) == folder


def test_offline_mode_asks_nothing(hub, monkeypatch):
    folder = fetch("lab/tiny")
    hub.add("lab/tiny", WANTED)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("lab/tiny") == folder
    with pytest.raises(SpecformerError, match="HF_HUB_OFFLINE is set"):
        fetch("lab/tiny", revision="v2")
    assert hub.requests == []


def test_a_silent_hub_is_waited_for_briefly_and_once(monkeypatch):
    folder, asked, answered, released = fetch("lab/tiny"), [], [], threading.Event()

    def hang(*_, **__):
        asked.append(1)
        answered.append(released.wait(30))

    monkeypatch.setattr(snapshots, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(snapshots, "_silent_until", {})
    monkeypatch.setattr(HfApi, "model_info", hang)
    assert fetch("lab/tiny") == fetch("lab/tiny") == folder
    assert (len(asked), answered) == (1, [])
    released.set()


def test_an_unfinished_refresh_leaves_the_old_snapshot_in_use(hub, caplog):
    old = fetch("lab/tiny")
    hub.add("lab/tiny", {**WANTED, "model.safetensors": safetensors_bytes({"v": np.ones(3)})})
    assert fetch("lab/tiny", weights=False) != old
    hub.gated.add("lab/tiny")
    assert fetch("lab/tiny") == old
    assert "is gated" in caplog.text
    hub.stop()
    assert fetch("lab/tiny") == old


def test_a_snapshot_that_an_older_client_left_partial_is_completed():
    folder = fetch("lab/tiny")
    shutil.rmtree(folder.parents[1] / "trees")
    (folder / "chat_template.jinja").unlink()
    assert names(fetch("lab/tiny")) == set(WANTED)


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("lab/tiny", "v9", "no branch, tag or commit v9"),
        ("lab/tiny", "0" * 40, "no branch, tag or commit 000"),
        ("lab/tiny", "", "Give the name of a branch"),
        ("lab/tiny", "../main", "Give the name of a branch"),
        ("local", "main", "Leave the revision out"),
    ],
)
def test_a_bad_revision(tmp_path, name, revision, message):
    fill(tmp_path / "local", WANTED)
    with pytest.raises(SpecformerError, match=message):
        fetch(name, revision=revision)


@pytest.mark.parametrize("lost", WANTED)
def test_half_a_download_is_finished_or_else_explained(hub, lost):
    (fetch("lab/tiny") / lost).unlink()
    folder = fetch("lab/tiny")
    assert names(folder) == set(WANTED)
    (folder / lost).unlink()
    hub.stop()
    with pytest.raises(SpecformerError, match=r"only partly downloaded.*Check the network"):
        fetch("lab/tiny")


def test_a_missing_model():
    with pytest.raises(SpecformerError, match=r"no model called lab/tinny.*spelling"):
        fetch("lab/tinny")


def test_a_gated_model(hub):
    hub.gated.add("lab/tiny")
    for _ in range(2):
        with pytest.raises(SpecformerError, match=r"^The model lab/tiny is gated.*hf auth login"):
            fetch("lab/tiny")


def test_no_network(hub):
    hub.stop()
    with pytest.raises(SpecformerError, match=r"^Cannot download.*cannot be reached"):
        fetch("lab/tiny")


@pytest.mark.parametrize("name", ["./head", "/no/head", "runs/a/head", "runs/haed", "~/haed", ""])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, name):
    (tmp_path / "runs").mkdir()
    with pytest.raises(SpecformerError, match="no head folder at"):
        fetch(name, "head")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": WEIGHTS[:-1]}, "truncated or damaged, at"),
        ({"model.safetensors": WEIGHTS[:20]}, "truncated or damaged"),
        ({"model.safetensors": b""}, "truncated or damaged"),
        ({"model.safetensors": "version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"pytorch_model.bin": b"1"}, "never loaded"),
        ({"model.safetensors.index.json": INDEX, "1.safetensors": WEIGHTS}, "2.safetensors is mis"),
        ({"model.safetensors.index.json": '{"weight_map": null}'}, "no weight_map"),
        ({"model.safetensors.index.json": '{"weight_map": {"w": 1}}'}, "1 is missing"),
    ],
)
def test_faults_of_a_local_folder(tmp_path, files, message):
    with pytest.raises(SpecformerError, match=message):
        fetch(fill(tmp_path / "m", {"config.json": "{}", **files}))


def test_a_near_miss_points_to_the_folder(tmp_path):
    head = fill(tmp_path / "run/head", WANTED)
    assert fetch("run/head", "head") == head
    for near_miss in ("run", "run/head/model.safetensors"):
        with pytest.raises(SpecformerError, match=str(head)):
            fetch(near_miss, "head")


def test_a_bucket_is_copied_and_kept_up_to_date(tmp_path, monkeypatch):
    serve_buckets_from(monkeypatch, tmp_path)
    remote = fill(tmp_path / "bucket/head", {**WANTED, **UNWANTED})
    folder = fetch("gs://bucket/head")
    assert names(folder) == set(WANTED)
    first_copy = (folder / "model.safetensors").stat().st_ino

    save(remote / "config.json", '{"new": 1}')
    (remote / "chat_template.jinja").unlink()
    assert names(fetch("gs://bucket/head")) == {"config.json", "model.safetensors"}
    assert (folder / "config.json").read_text() == '{"new": 1}'
    assert (folder / "model.safetensors").stat().st_ino == first_copy
    for damaged in (b'{"ne', b'{"new": 2}'):
        (folder / "config.json").write_bytes(damaged)
        os.utime(folder / "config.json", (1, 1))
        assert (fetch("gs://bucket/head") / "config.json").read_text() == '{"new": 1}'
    with pytest.raises(SpecformerError, match="gs://bucket/haed: it does not exist"):
        fetch("gs://bucket/haed")


def test_a_bucket_is_copied_elsewhere_if_the_cache_cannot_be_written(tmp_path, monkeypatch):
    serve_buckets_from(monkeypatch, tmp_path)
    fill(tmp_path / "bucket/head", WANTED)
    (tmp_path / "cache").touch()
    assert names(fetch("gs://bucket/head")) == set(WANTED)


def test_a_hub_cache_that_cannot_be_written_gets_one_message(tmp_path, monkeypatch):
    (tmp_path / "hub").touch()
    handler = logging.StreamHandler(said := io.StringIO())
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [handler])
    with pytest.raises(SpecformerError, match=r"hub cannot be written .* set HF_HOME"):
        fetch("lab/tiny")
    assert said.getvalue() == ""
