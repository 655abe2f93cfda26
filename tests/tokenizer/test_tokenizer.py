import json
import shutil
import subprocess
import sys

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from specformer_jax.errors import SpecformerError
from specformer_jax.files.hub import fetch_folder
from specformer_jax.tokenizer.prompt import Message, Prompt
from specformer_jax.tokenizer.tokenizer import Tokenizer

CHAT = (Message("system", "a"), Message("user", "b <é>"), Message("assistant", "c"))
CHAT += (Message("user", "a  1234\n\n5"),)
TURNS = [{"role": turn.role, "content": turn.content} for turn in CHAT]
# Every extension that transformers adds to Jinja.
TEMPLATE = """{{ bos_token }}
{% set state = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}
    {% if message['role'] == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}
    {% set state.count = state.count + 1 %}
{% endfor %}
{{ state.count }} {{ strftime_now('%%') }} {{ tools is none }}
{% if add_generation_prompt and enable_thinking is false %}c{% endif %}
"""


@pytest.fixture(scope="module")
def smol(smollm):
    folder = fetch_folder(smollm, what="model", weights=False)
    return Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder), folder


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Makes a tokenizer that adds a start token, as Llama's does."""
    monkeypatch.setenv("SPECFORMER_CACHE", str(tmp_path / "cache"))
    vocabulary = {"<s>": 0, "?": 1, "a": 2, "b": 3, "c": 4}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    backend.enable_truncation(4)
    backend.save(str(tmp_path / "tokenizer.json"))

    def make(template=TEMPLATE, **options):
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
        config["chat_template"] = template
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        return Tokenizer.load(tmp_path, options)

    return make


@given(st.text() | st.lists(st.sampled_from([*"12 \n.a½", "<|im_start|>"])).map("".join))
def test_text_matches_transformers(smol, text):
    ours, theirs, _ = smol
    ids = theirs.encode(text)
    assert ours.encode(text) == ids
    assert ours.decode([*ids, 60_000]) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("start", [0, 1, 3])
def test_chats_match_transformers(smol, start):
    ours, theirs, _ = smol
    expected = theirs.apply_chat_template(TURNS[start:], add_generation_prompt=True)
    assert ours.encode_prompt(Prompt("", messages=tuple(CHAT[start:]))) == expected["input_ids"]


def test_the_fingerprint_that_corpora_store_does_not_drift(smol):
    assert smol[0].fingerprint == "97e039eefd86d56a"


def test_a_warm_start_does_not_import_transformers(tiny, tmp_path):
    expected = tiny().encode("a b")
    script = (
        "import sys; from specformer_jax.tokenizer.tokenizer import Tokenizer\n"
        "print(Tokenizer.load(sys.argv[1]).encode('a b'), 'transformers' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output == f"{expected} False\n"


@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}])
@pytest.mark.parametrize("opens_turn", [True, False])
def test_template_features_match_transformers(tiny, tmp_path, options, opens_turn):
    text = tiny(**options).render(CHAT, opens_turn)
    assert text == AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        TURNS, tokenize=False, add_generation_prompt=opens_turn, **options
    )


def test_the_start_token_comes_once_and_nothing_is_cut(tiny):
    tokenizer = tiny("{{ bos_token }}{{ messages[0].content }}")
    expected = [0, 2, 3, 4, 2, 3]
    assert tokenizer.encode("<s>a b c a b") == expected
    for raw in (True, False):
        assert tokenizer.encode_prompt(Prompt("here", text="a b c a b"), raw) == expected


def test_the_fingerprint_follows_the_template_and_its_options(tiny):
    variants = [tiny(), tiny(enable_thinking=False), tiny("other"), tiny()]
    assert len({tokenizer.fingerprint for tokenizer in variants}) == 3


def test_an_unused_option_is_pointed_out(tiny, caplog):
    tiny(enable_thinkng=False)
    assert "enable_thinkng" in caplog.text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TEMPLATE, "No tools"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "broken at line 1"),
        ("{# nothing #}", "no tokens"),
    ],
    ids=["refusal", "sandbox", "syntax", "empty"],
)
def test_template_failures_name_the_prompt(tiny, template, message):
    with pytest.raises(SpecformerError, match=f"^here: .*{message}"):
        tiny(template).encode_prompt(Prompt("here", messages=(Message("tool", "a"),)))


def test_without_a_template_text_is_raw_and_conversations_are_refused(tiny, caplog):
    tokenizer = tiny(None)
    for _ in range(2):
        assert tokenizer.encode_prompt(Prompt("here", text="a")) == [0, 2]
    assert caplog.text.count("no chat template") == 1
    with pytest.raises(SpecformerError, match="this model has none"):
        tokenizer.encode_prompt(Prompt("here", messages=CHAT))


def test_without_tokenizer_files_only_ids_work(tmp_path):
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.encode_prompt(Prompt("here", input_ids=(1, 2))) == [1, 2]
    assert tokenizer.decode([1, 2]) == ""
    with pytest.raises(SpecformerError, match="has no tokenizer"):
        tokenizer.encode_prompt(Prompt("here", text="a"))


def test_a_damaged_or_unwritable_cache_is_not_fatal(tiny, tmp_path):
    tiny()
    [cached] = (tmp_path / "cache/tokenizers").iterdir()
    cached.write_bytes(cached.read_bytes()[:-20])
    assert tiny().encode("a") == [0, 2]
    cached.write_bytes(cached.read_bytes().replace(b'"a":2,"b":3', b'"b":2,"a":3'))
    assert tiny().encode("a") == [0, 2]
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert tiny().encode("a") == [0, 2]


def test_a_broken_install_of_transformers_is_explained(tiny, tmp_path, monkeypatch):
    (tmp_path / "transformers.py").write_text("raise ImportError('Too old.')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delitem(sys.modules, "transformers")
    with pytest.raises(SpecformerError, match=r"did not run \(ImportError: Too old"):
        tiny()


def test_a_truncated_tokenizer_is_explained(tiny, tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(SpecformerError, match="Cannot load the tokenizer"):
        tiny()


def test_a_mistral_folder_opens_where_mistral_common_is_installed(tiny, tmp_path, monkeypatch):
    """transformers would then choose a class that is no wrapper of a `tokenizers` back end."""
    from transformers.integrations.mistral import tokenizer as mistral
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: True)
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    (tmp_path / "tekken.json").write_text("{}")
    assert tiny().encode("a b") == [0, 2, 3]


@pytest.mark.parametrize(
    ("second", "expected"),
    [("{{ m.content }}|", "a|b|c|"), ("", "a\n\nb|c|"), ("{{ raise_exception('') }}", "a\n\nb|c|")],
    ids=["shown", "dropped", "refused"],
)
def test_leading_system_turns_are_joined_where_the_template_takes_one(tiny, second, expected):
    template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
        + second
        + "{% else %}{{ m.content }}|{% endif %}{% endfor %}"
    )
    turns = [Message("system", "a"), Message("system", "b"), Message("user", "c")]
    tokenizer = tiny(template)
    assert tokenizer.render(turns) == expected
    assert tokenizer.joins_system_turns(Prompt("", messages=turns), False) == ("\n" in expected)
