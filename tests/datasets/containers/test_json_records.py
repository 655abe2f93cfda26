import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specformer_jax.datasets.containers import json_records
from specformer_jax.datasets.reader import read_prompts
from specformer_jax.errors import SpecformerError
from tests.support.prompt_files import save, texts

RECORDS = [{"prompt": "a"}, {"prompt": "b"}]
CHATS = [[{"role": "user", "content": text}] for text in "ab"]


@pytest.mark.parametrize(
    "content",
    [
        '{"prompt": "a"}\n{"prompt": "b"}',
        '{"prompt": "a"}{"prompt": "b"}',
        '{"prompt": "a"},\nnull\n{"prompt": "b"},',
        '"a"\n"b"',
        '["a", null, "b",]',
        '[{"prompt": "a", "seed": NaN}, {"prompt": "b", "note": "a\ttab"}]',
        json.dumps(RECORDS),
        json.dumps(CHATS),
        json.dumps({"version": 1, "Data": RECORDS}),
        json.dumps({"prompts": ["a", "b"]}, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        "\n".join(json.dumps(chat) for chat in CHATS),
        "\n".join(json.dumps([{**turn, "name": "Ann"}]) for [turn] in CHATS),
        json.dumps([{**record, "role": "cook", "content": "c"} for record in RECORDS]),
        "\n".join(json.dumps(chat, indent=0) for chat in CHATS),
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_layouts_under_either_name(tmp_path, name, content):
    assert texts(save(tmp_path / name, content)) == ["a", "b"]


def test_lines_of_token_ids(tmp_path):
    prompts = read_prompts(save(tmp_path / "a.jsonl", "[1, 2]\n[3]"))
    assert [prompt.input_ids for prompt in prompts] == [(1, 2), (3,)]


def test_a_broken_first_line_spoils_only_itself(tmp_path):
    path = save(tmp_path / "a.jsonl", '{"prompt": "a",\n{"prompt": "b"}')
    assert texts(path, on_bad=lambda error: None) == ["b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"prompt": "a"},\n{"x":\n1}]', "line 3: there is no prompt"),
        ('[{"prompt": "a"}, {"x": 1}]', "line 1, item 2: there is no prompt"),
        ('[\n{"prompt":\n oops}]', "line 3: this is not JSON .* at 'oops"),
        ('[\n{"prompt": "a"},\n{"prompt": "b', "line 3: the record is cut short"),
        ('[\n{"prompt": "a"}', "ends before its closing"),
        ("{'prompt': 'a'}", "double quotes"),
        ('"a" and more', "Extra text"),
        ("[" * 100_000, "over 100 levels"),
        ('{"prompt": "a", "b": ' + "[" * 100 + "]" * 100 + "}", "over 100 levels"),
        ('{"prompt": "a", "b": ' + "9" * 5000 + "}", "too many digits"),
    ],
    ids=range(10),
)
def test_faults_are_located(tmp_path, content, message):
    with pytest.raises(SpecformerError, match=message):
        texts(save(tmp_path / "a.json", content))


@settings(max_examples=60)
@given(
    st.lists(st.text('a"\\]},\n😀', min_size=1).filter(str.strip), min_size=1),
    st.sampled_from([None, 1]),
    st.integers(1, 40),
)
def test_an_array_reads_the_same_through_any_window(tmp_path_factory, prompts, indent, window):
    records = [{"prompt": text, "other": [False, -1.5e-9, -float("inf")]} for text in prompts]
    path = save(tmp_path_factory.getbasetemp() / "a.json", json.dumps(records, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_CHUNK_CHARS", window)
        assert texts(path) == prompts
