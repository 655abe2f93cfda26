import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specformer_jax.datasets.reader import read_prompts
from specformer_jax.errors import SpecformerError
from tests.support.prompt_files import save, texts


@pytest.mark.parametrize(
    "content",
    [
        "id;prompt\n1;a, b\n2;c",
        "```csv\nprompt\na, b\nc\n```",
        "sep=;\nid;prompt\n1;a, b\n2;c",
        'Our prompts, March\n,\nID, Prompt \n1, "a, b"\n,\n2, c ',
        'Prompt\n\nid,prompt\n1,"a, b"\n2,c',
        ',prompt,,\n0,"a, b",,\n,,,\n1,c,,',
        'prompt,seed\n"a, b",1\nc',
        'prompt\na, b\n""\nc',
        '"prompt"\n"a, b"\n"c"',
        "id\tprompt\n1\ta, b\n\t\n2\tc",
    ],
)
def test_tables_as_saved(tmp_path, content):
    assert texts(save(tmp_path / "a.csv", content)) == ["a, b", "c"]


def test_excels_unicode_text(tmp_path):
    content = 'id\tprompt\r\n1\t"a\r\nb"\r\n'.encode("utf-16")
    assert texts(save(tmp_path / "a.txt", content)) == ["a\nb"]


def test_a_tsv_that_never_quotes(tmp_path):
    assert texts(save(tmp_path / "a.tsv", 'id\ttext\n1\t"Hi," I said')) == ['"Hi," I said']


def test_options_find_their_own_header(tmp_path):
    path = save(tmp_path / "a.csv", "Title\nUser Query;Topic\nWhy?;sky")
    assert texts(path, field="user query") == ["Why?"]
    assert texts(path, template="{topic}: {user_query}") == ["sky: Why?"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,query\n1,a", "no header .* `field` option"),
        ("prompt,Prompt\na,b", "line 1: two columns"),
        ('Title\nid,prompt\n1,"a\nb"\n2,c, d', "line 5: the row has 3 cells"),
        ('id,prompt\n1,"a\n2,b\n3,c', "line 2: a quote is out of place by line 4"),
        ("id,prompt\n1,", "line 2: 'prompt' is empty"),
        ("id,prompt\n1,Привет мир".encode("cp1251"), "line 2: .* --encoding"),
    ],
)
def test_faults_are_located(tmp_path, content, message):
    with pytest.raises(SpecformerError, match=message):
        texts(save(tmp_path / "a.csv", content))


@given(
    st.lists(st.text('a,;|\t\n" ').filter(lambda text: "a" in text), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([["prompt"], ["text", "note"]]),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, prompts, delimiter, header):
    buffer = io.StringIO()
    rows = [[text] * len(header) for text in prompts]
    csv.writer(buffer, delimiter=delimiter).writerows([header, *rows])
    assert texts(save(tmp_path_factory.getbasetemp() / "a.csv", buffer.getvalue())) == prompts


def test_a_european_spreadsheets_decimal_commas(tmp_path):
    path = save(tmp_path / "a.csv", "prompt;temperature;top_p;presence_penalty\nHi;0,7;.9;-1,5")
    [prompt] = read_prompts(path)
    assert prompt.sampling == {"temperature": 0.7, "top_p": 0.9, "presence_penalty": -1.5}
