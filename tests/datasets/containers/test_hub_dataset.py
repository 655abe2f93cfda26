import pytest

from specformer_jax.datasets.reader import read_prompts
from specformer_jax.errors import SpecformerError
from tests.support.prompt_files import parquet_bytes, texts
from tests.support.stand_in_hub import stand_in_hub


def files(*paths):
    """Parquet files in UltraChat's layout, each of which asks its own path."""

    def record(path):
        turns = [{"content": path, "role": "user"}, {"content": "No.", "role": "assistant"}]
        return {"prompt": path, "prompt_id": "f0e3", "messages": turns}

    return {"README.md": b"#", **{path: parquet_bytes([record(path)]) for path in paths}}


TRAIN = [f"data/train_sft-0000{number}-of-00003-a3ec.parquet" for number in range(3)]
TEST = "data/test_sft-00000-of-00001-f7df.parquet"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.add("lab/chat", files(TEST, "data/train_gen-00000-of-00001-a6c9.parquet", *TRAIN))
        hub.add("lab/sums", files("main/train-00000-of-00001.parquet", "hard/test.parquet"))
        hub.add("lab/lines", {"data.jsonl": b"{}"})
        yield hub


def test_a_split_is_gathered_from_every_page(hub):
    assert texts("hf:lab/chat:train_sft") == TRAIN
    assert sum("cursor=" in request for request in hub.requests) == 2
    assert texts("hf:lab/chat") == TRAIN
    assert texts("hf:lab/chat:test_sft") == [TEST]


def test_a_file_is_downloaded_only_when_it_is_reached(hub):
    assert next(read_prompts("hf:lab/chat")).origin == f"hf:lab/chat/{TRAIN[0]}, row 1"
    assert all(request.endswith(TRAIN[0]) for request in hub.requests if "/resolve/" in request)


def test_configs():
    assert texts("hf:lab/sums/main") == ["main/train-00000-of-00001.parquet"]
    assert texts("hf:lab/sums/hard") == ["hard/test.parquet"]


def test_the_hubs_own_conversion_serves_other_formats(hub):
    converted = files("default/partial-train/0000.parquet", "default/test/0000.parquet")
    hub.add("lab/lines", converted, branch="refs/convert/parquet")
    assert texts("hf:lab/lines") == ["default/partial-train/0000.parquet"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf:lab/chat:train", ":test_sft, :train_gen, :train_sft"),
        ("hf:lab/sums", "/hard, /main"),
        ("hf:lab/sums/main", "is gated"),
        ("hf:lab/lines", "no Parquet files"),
        ("hf:lab/nothing", "no data set called"),
        ("hf:chat", "Write hf:OWNER/NAME"),
    ],
)
def test_failures_are_explained(hub, source, message):
    hub.gated.add("lab/sums")
    with pytest.raises(SpecformerError, match=message):
        texts(source)


def test_no_network(hub):
    hub.stop()
    with pytest.raises(SpecformerError, match="cannot be reached"):
        texts("hf:lab/chat")
