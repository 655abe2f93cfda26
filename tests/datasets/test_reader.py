import bz2
import contextlib
import gzip
import io
import json
import lzma
import os
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specformer_jax.datasets.reader import check_prompts, read_prompts
from specformer_jax.errors import SpecformerError
from specformer_jax.files.text import check_encoding, decode_text
from tests.support.prompt_files import parquet_bytes, save, texts
from tests.support.stand_in_bucket import serve_buckets_from

PROMPTS = ["Why, oh café?", 'Say "hi"; go\u2028on', "天空"]
RECORDS = [{"id": number, "prompt": text} for number, text in enumerate(PROMPTS)]
TEXT_FILES = {
    "a.jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "a.json": json.dumps(RECORDS, indent=1, ensure_ascii=False),
    "a.csv": 'id,prompt\n0,"Why, oh café?"\n1,"Say ""hi""; go\u2028on"\n2,天空\n',
    "a.tsv": "id\tprompt\n" + "".join(f"0\t{text}\n" for text in PROMPTS),
    "a.txt": "\n".join(PROMPTS),
}
FILES = {name: text.encode() for name, text in TEXT_FILES.items()}
FILES["a.parquet"] = parquet_bytes(RECORDS)
PROPERTY = settings(max_examples=300)


def pipe_in(monkeypatch, content):
    reading, writing = os.pipe()
    os.write(writing, content)
    os.close(writing)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(os.fdopen(reading, "rb")))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("", bytes), (".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress)],
)
def test_each_container_in_a_file_and_through_a_pipe(tmp_path, monkeypatch, name, suffix, pack):
    assert texts(save(tmp_path / (name + suffix), pack(FILES[name]))) == PROMPTS
    pipe_in(monkeypatch, pack(FILES[name]))
    assert check_prompts("-") is None
    assert texts("-") == PROMPTS


@pytest.mark.parametrize("name", TEXT_FILES)
def test_each_encoding_and_line_end(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for line_end in ("\r\n", "\r", "\n \n\n"):
            content = f"\n{TEXT_FILES[name]}".replace("\n", line_end).encode(encoding)
            assert texts(save(tmp_path / name, content)) == PROMPTS, (encoding, line_end)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("What costs £5?", "cp1252"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("Gökyüzü ışığı", "cp1254"),
        ("Почему небо голубое?", "cp1251"),
        ("空はなぜ青い表", "shift_jis"),
        ("为什么天空是蓝色的", "gbk"),
    ],
)
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("a.csv", "prompt\r\nWhy?\r\n%s"),
        ("a.txt", "Why?\n\n%s"),
        ("a.jsonl", '{"prompt": "Why?"}\n\n{"prompt": "%s"}'),
        ("a.json", '[\n{"prompt": "Why?"},\n{"prompt": "%s"}]'),
    ],
)
def test_a_code_page_is_read_only_when_it_is_named(tmp_path, name, layout, text, encoding):
    path = save(tmp_path / name, (layout % text).encode(encoding))
    with pytest.raises(SpecformerError, match=r"line 3: this is not UTF-8.*--encoding.*cp1252"):
        check_prompts(path)
    assert texts(path, encoding=encoding) == ["Why?", text]


def test_one_stray_byte_spoils_only_its_own_record(tmp_path):
    content = b"prompt,note\nWhy?,\x92\n" + "über,\n".encode() * 600
    bad = []
    assert texts(save(tmp_path / "a.csv", content), on_bad=bad.append) == ["über"] * 600
    assert ["line 2: this is not UTF-8" in str(error) for error in bad] == [True]


@pytest.mark.parametrize("field", ["größe", "prompt"])
def test_a_header_in_a_code_page_is_blamed_on_its_encoding(tmp_path, field):
    path = save(tmp_path / "a.csv", "Titel\ngröße;prompt\nS;S\n".encode("cp1252"))
    with pytest.raises(SpecformerError, match="line 2: this is not UTF-8"):
        texts(path, field=field)
    assert texts(path, field=field, encoding="cp1252") == ["S"]


def test_a_byte_order_mark_outranks_the_named_encoding(tmp_path):
    for encoding in ("cp1252", "utf-16", "utf-8-sig"):
        save(tmp_path / f"{encoding}.txt", "café".encode(encoding))
    assert texts(tmp_path, encoding="cp1252") == ["café"] * 3


def test_unmarked_utf16_that_begins_beyond_ascii_needs_its_name(monkeypatch):
    pipe_in(monkeypatch, content := "天空 blue?".encode("utf-16-le"))
    with pytest.raises(SpecformerError, match="--encoding utf-16-le"):
        texts("-")
    pipe_in(monkeypatch, content)
    assert texts("-", encoding="utf-16-le") == ["天空 blue?"]


@pytest.mark.parametrize("name", ["ansi", "base64", "utf-16", "idna", "", "a\0"])
def test_an_encoding_that_cannot_read_a_file_is_refused(name):
    with pytest.raises(SpecformerError, match="such as cp1252"):
        check_encoding(name)


def test_a_schema_or_config_that_is_not_unicode_is_refused_with_its_line():
    with pytest.raises(SpecformerError, match="here, line 2: this is not UTF-8"):
        decode_text('{\r\n"const": "£5"}'.encode("cp1252"), "here")


@pytest.mark.parametrize("before", [0, *range(2**16 - 4, 2**16 + 1)])
def test_a_character_may_span_two_blocks(tmp_path, before):
    prompts = ["a" * before + "x→y", "x🙂"]
    assert texts(save(tmp_path / "a.txt", "\n".join(prompts))) == prompts


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv"])
def test_files_joined_with_cat(tmp_path, name):
    assert texts(save(tmp_path / name, TEXT_FILES[name].encode("utf-8-sig") * 2)) == PROMPTS * 2


@pytest.mark.parametrize(
    "first", ["[INST] Hi", "[1] Who?", "{name} is", "Question, please", "text", '{"a": 1} as YAML']
)
def test_plain_text_that_resembles_another_format(tmp_path, first):
    assert texts(save(tmp_path / "a.txt", f"{first}\nid,text")) == [first, "id,text"]


def test_a_mistyped_column_is_not_taken_for_plain_text(monkeypatch):
    pipe_in(monkeypatch, b"id,query\n1,a")
    with pytest.raises(SpecformerError, match="no field 'qeury' in 'id,query'"):
        texts("-", field="qeury")


def test_folders_and_globs_have_a_natural_order_and_leave_out_clutter(tmp_path, monkeypatch):
    for name in ("10.txt", "2.txt", "sub/[1].txt", "README.txt", ".hidden.txt", "notes.md"):
        save(tmp_path / "bucket" / name, name)
    folder = tmp_path / "bucket"
    (folder / "loop").symlink_to(folder)
    assert texts(folder) == ["2.txt", "10.txt", "sub/[1].txt"]
    (folder / "loop").unlink()
    assert texts(folder / "*.txt") == ["2.txt", "10.txt"]
    assert texts(folder / "**/*].txt") == texts(folder / "sub/[1].txt") == ["sub/[1].txt"]
    serve_buckets_from(monkeypatch, tmp_path)
    assert texts("gs://bucket") == texts(folder)
    assert texts("gs://bucket/*.txt") == ["2.txt", "10.txt"]


def test_a_wrong_path_is_explained(tmp_path):
    save(tmp_path / "prompts.jsonl", "")
    with pytest.raises(SpecformerError, match=r"Did you mean prompts\.jsonl"):
        check_prompts(tmp_path / "promts.jsonl")
    with pytest.raises(SpecformerError, match=r"no file or folder ''\. Check the path"):
        check_prompts("")
    with pytest.raises(SpecformerError, match="has no prompt files"):
        check_prompts(tmp_path / "*.csv")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n\n", "holds no prompts"),
        ("a.json", b"[]", "holds no prompts"),
        ("a.csv", b"prompt\n", "holds no prompts"),
        ("a.jsonl", b'{"query": "a"}', "Every record is bad.*fields are: query"),
        ("a.jsonl.gz", gzip.compress(FILES["a.jsonl"])[:-9], "cut short"),
        ("a.parquet", FILES["a.parquet"][:-9], "cut short"),
        ("a.csv", b"PK\x03\x04", "Save it as CSV"),
        ("a.txt", bytes(1000), "not text"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=range(9),
)
def test_faults_of_a_whole_file_cannot_be_skipped(tmp_path, name, content, message):
    with pytest.raises(SpecformerError, match=f"{name} .*{message}"):
        check_prompts(save(tmp_path / name, content), skip_bad=True)


def test_bad_records_are_named_and_can_be_skipped(tmp_path):
    content = b'{"prompt": "a"}\n\n{"prompt": \n{"prompt": "caf\x81"}\n{"x": 1}\n{"prompt": "b"}'
    path = save(tmp_path / "a.jsonl", content)
    with pytest.raises(SpecformerError, match=r"a\.jsonl, line 3: the record is cut short"):
        check_prompts(path)
    assert check_prompts(path, limit=1) == 1
    assert check_prompts(path, skip_bad=True) == 2
    bad = []
    assert texts(path, on_bad=bad.append) == ["a", "b"]
    assert [str(error).split(":")[0] for error in bad] == [f"{path}, line {n}" for n in (3, 4, 5)]


def test_checking_does_not_drain_a_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert check_prompts(tmp_path / "pipe") is None


@pytest.mark.parametrize(
    ("start", "item"),
    [("", '{"text": "a"}\n'), ("[", '{"text": "a"},'), ("text\n", "a\n")],
    ids=["jsonl", "json", "csv"],
)
def test_the_first_prompt_comes_before_the_rest_is_read(monkeypatch, start, item):
    stream = io.BytesIO((start + item * 10**6).encode())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
    assert next(read_prompts("-")).text == "a"
    assert stream.tell() < 200_000


@pytest.mark.parametrize(
    ("name", "layout"),
    [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.csv", 'text\n"%s"')],
)
def test_a_book_fits_in_a_record_and_the_limit_is_named(tmp_path, name, layout):
    assert texts(save(tmp_path / name, layout % ("a" * 5_000_000))) == ["a" * 5_000_000]
    with pytest.raises(SpecformerError, match="over 16,777,216 characters"):
        texts(save(tmp_path / name, layout % ("a" * 2**24)))


def assert_prompts_or_a_message(path):
    with contextlib.suppress(SpecformerError):
        for prompt in read_prompts(path, on_bad=lambda error: None):
            assert prompt.input_ids or prompt.conversation[-1].content.encode()


PIECES = [*(bytes([byte]) for byte in b'{}[]",:;\t\n\r\\ 1\0\xff'), b"prompt", b'"text"', b"null"]


@PROPERTY
@given(st.sampled_from(list(FILES)), st.binary() | st.lists(st.sampled_from(PIECES)).map(b"".join))
def test_arbitrary_bytes(tmp_path_factory, name, content):
    assert_prompts_or_a_message(save(tmp_path_factory.getbasetemp() / name, content))


@PROPERTY
@given(st.sampled_from(list(FILES)), st.sampled_from([bytes, gzip.compress]), st.data())
def test_damaged_files(tmp_path_factory, name, pack, data):
    content = bytearray(pack(FILES[name]))
    start = data.draw(st.integers(0, len(content)))
    content[start : start + data.draw(st.sampled_from([0, 1, 4, 999]))] = data.draw(
        st.binary(max_size=4) | st.sampled_from(PIECES)
    )
    assert_prompts_or_a_message(save(tmp_path_factory.getbasetemp() / name, content))
