import contextlib
import zipfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("references")
    zipfile.ZipFile(Path(__file__).parents[1] / "references" / "outputs.zip").extractall(folder)
    return folder


@pytest.fixture
def references(unpacked):
    """Runs the test among the references' heads and their `target`. Do not change them."""
    with contextlib.chdir(unpacked):
        yield unpacked
