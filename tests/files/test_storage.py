import errno
import os
import subprocess
import sys

import pytest

from specformer_jax.errors import SpecformerError
from specformer_jax.files.cache import cache_dir
from specformer_jax.files.storage import as_path, read_json, write_atomically
from tests.support.stand_in_bucket import serve_buckets_from
from tests.support.stand_in_gcs_server import serve_gcs

TWO_WRITERS = """
import pathlib, sys
import fsspec
from specformer_jax.files.storage import as_path, write_atomically

folder, behind_its_back = as_path("gs://bucket/corpus"), pathlib.Path(sys.argv[1])
write_atomically(folder / "ours", b"1")
print([path.name for path in folder.iterdir()], (folder / "theirs").exists())
(behind_its_back / "theirs").write_text("2")
(behind_its_back / "ours").write_text("longer")
print((folder / "theirs").exists(), (folder / "ours").read_text(), len(list(folder.iterdir())))
print(fsspec.get_filesystem_class("gcs").__name__)
"""


def test_local_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    assert str(as_path("runs/a")) == f"{tmp_path}/runs/a"
    assert str(as_path("~/a")) == "/home/someone/a"


def test_the_cache_may_be_named_with_a_tilde(tmp_path, monkeypatch):
    """Only a shell expands it. A Dockerfile or a .env file does not."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SPECFORMER_CACHE", "~/cache")
    assert cache_dir("a") == tmp_path / "cache/a"


def test_a_bucket_is_written_and_read(tmp_path, monkeypatch):
    serve_buckets_from(monkeypatch, tmp_path)
    assert str(as_path("gs://bucket/a.json")) == "gs://bucket/a.json"
    write_atomically("gs://bucket/a.json", b'{"a": 1}')
    assert (tmp_path / "bucket/a.json").read_bytes() == b'{"a": 1}'
    assert read_json("gs://bucket/a.json") == {"a": 1}


def test_what_another_host_writes_is_seen_after_a_listing(tmp_path):
    """In a process of its own, through the class that gcsfs gives its users."""
    (tmp_path / "bucket").mkdir()
    with serve_gcs(tmp_path) as stand_in:
        command = [sys.executable, "-c", TWO_WRITERS, tmp_path / "bucket/corpus"]
        done = subprocess.run(command, env=os.environ | stand_in, capture_output=True, text=True)
    expected = ["['ours'] False", "True longer 2", "ExtendedGcsFileSystem"]
    assert done.stdout.splitlines() == expected, done.stderr


def test_a_bucket_without_gcsfs_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(SpecformerError, match=r"specformer-jax\[gcs\]"):
        as_path("gs://bucket/a")


def test_other_schemes_are_refused():
    with pytest.raises(SpecformerError, match="Download it first"):
        as_path("s3://bucket/a")


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "new" / "a"
    write_atomically(path, b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(SpecformerError, match="Free some space"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_a_folder_that_cannot_be_made_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SpecformerError, match=r"Cannot write .*file/a/b: not a directory"):
        write_atomically(tmp_path / "file/a/b", b"")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_in_any_unicode_encoding(tmp_path, encoding):
    (tmp_path / "a").write_text('{"name": "café"}', encoding)
    assert read_json(tmp_path / "a") == {"name": "café"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b'{"a": ', "cut short"),
        (b"[" * 100_000, "not JSON"),
        (b"[1]", "JSON object"),
        (b'{\n"a": "caf\x81"}', "line 2: .* Save it as UTF-8"),
    ],
    ids=["missing", "truncated", "deep", "array", "not-text"],
)
def test_bad_json_is_explained(tmp_path, content, message):
    if content:
        (tmp_path / "a").write_bytes(content)
    with pytest.raises(SpecformerError, match=message):
        read_json(tmp_path / "a")
