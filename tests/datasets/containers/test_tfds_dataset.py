import json
import shutil
import sys

import pytest
from tensorflow_datasets.core import constants
from tensorflow_datasets.core.utils import lazy_imports_utils

from specformer_jax.errors import SpecformerError
from tests.support.prompt_files import texts
from tests.support.tfds_dataset import QUESTIONS, TinyChat, prepare_tiny_chat


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return prepare_tiny_chat(tmp_path_factory.mktemp("tfds"))


def test_a_prepared_folder_is_read_without_tensorflow(source):
    assert texts(source) == texts(source, field="question") == QUESTIONS
    assert texts(f"{source}:test") == ["Où est le café ?"]
    assert texts(f"{source}:train[2:4]") == QUESTIONS[2:4]
    assert "tensorflow" not in sys.modules


def test_a_name_is_prepared_on_first_use(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(constants, "DATA_DIR", str(tmp_path))
    assert texts("tfds:tiny_chat") == texts("tfds:tiny_chat:1.0.0:train") == QUESTIONS
    assert (tmp_path / "tiny_chat/1.0.0/dataset_info.json").exists()
    assert capsys.readouterr().out == ""


def test_wrong_names_are_explained(source, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "DATA_DIR", str(tmp_path))
    with pytest.raises(SpecformerError, match=":test, :train"):
        texts(f"{source}:dev")
    with pytest.raises(SpecformerError, match="Did you mean tfds:tiny_chat"):
        texts("tfds:tiny_chats")
    with pytest.raises(SpecformerError, match="nor a prepared folder"):
        texts(f"tfds:{tmp_path}")


@pytest.mark.parametrize("method", ["_info", "_split_generators"])
def test_a_builder_that_needs_tensorflow_says_so(method, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(constants, "DATA_DIR", str(tmp_path))
    monkeypatch.setattr(TinyChat, method, lambda *_, **__: lazy_imports_utils.tensorflow.io)
    with pytest.raises(SpecformerError, match=r"needs the package tensorflow\. Install that, or"):
        texts("tfds:tiny_chat")
    assert capsys.readouterr().out == ""


def test_tfrecord_is_explained(source, tmp_path):
    folder = shutil.copytree(source.removeprefix("tfds:"), tmp_path / "tiny_chat/1.0.0")
    info = folder / "dataset_info.json"
    info.write_text(json.dumps({**json.loads(info.read_text()), "fileFormat": "tfrecord"}))
    with pytest.raises(SpecformerError, match="needs TensorFlow"):
        texts(f"tfds:{folder}")
