import shutil
import subprocess
import sys
import tarfile
from importlib import metadata

from specformer_jax.cloud.bundle import PACKAGE, SLICE_EXTRAS, Bundle, pinned_requirements

BUILD = "from setuptools.build_meta import build_wheel; build_wheel('..')"
BUNDLE = "from specformer_jax.cloud.bundle import *; Bundle({}).write_archive(Path('../b.tar.gz'))"


def contents(path):
    with tarfile.open(path) as archive:
        return {m.name: archive.extractfile(m).read() for m in archive if m.isfile()}


def test_requirements_are_the_versions_installed_here_with_the_extras_for_a_slice():
    lines = pinned_requirements(SLICE_EXTRAS)
    assert f"jax[tpu]=={metadata.version('jax')}" in lines
    assert f"etils[epath-gcs]=={metadata.version('etils')}" in lines
    assert not any(line.startswith(("torch", "jax[cuda")) for line in lines)


def test_strays_in_a_checkout_stay_behind(tmp_path, monkeypatch):
    (package := tmp_path / "package").mkdir()
    for name in ("__init__.py", ".env", "notes.txt", "../key.json"):
        (package / name).touch()
    (package / "link.json").symlink_to(tmp_path / "key.json")
    (package / "folder").symlink_to(tmp_path)
    monkeypatch.setattr("specformer_jax.cloud.bundle.PACKAGE", package)
    Bundle({}).write_archive(archive := tmp_path / "a.tar.gz")
    assert set(contents(archive)) == {"package/__init__.py", "config.yaml", "requirements.txt"}


def test_an_installed_wheel_ships_what_its_checkout_does(tmp_path, monkeypatch):
    checkout = tmp_path / "checkout"
    shutil.copytree(PACKAGE, checkout / PACKAGE.name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(PACKAGE.parent / name, checkout)
    monkeypatch.setattr("specformer_jax.cloud.bundle.PACKAGE", checkout / PACKAGE.name)
    Bundle({}).write_archive(tmp_path / "a.tar.gz")

    subprocess.run([sys.executable, "-c", BUILD], cwd=checkout, check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site-packages", "zip")
    subprocess.run([sys.executable, "-c", BUNDLE], cwd=tmp_path / "site-packages", check=True)

    assert "specformer_jax/cloud/worker.py" in contents(tmp_path / "a.tar.gz")
    assert contents(tmp_path / "b.tar.gz") == contents(tmp_path / "a.tar.gz")
