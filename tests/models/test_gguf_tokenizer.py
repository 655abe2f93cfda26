"""A GGUF file's tokenizer, against the original's."""

import json
import shutil

import pytest
import transformers  # noqa: F401, or each tokenizer would start a process that imports it.
from gguf import TokenType

from specformer_jax import SpecformerError
from specformer_jax.drafters.formats.target_traits import TargetTraits
from specformer_jax.drafters.methods.draft_model import DraftModelSource
from specformer_jax.models.files import fetch_model
from specformer_jax.models.loader import ModelSource
from specformer_jax.tokenizer.tokenizer import Tokenizer
from tests.references.convert_gguf import MODELS
from tests.support.checkpoints import END_OF_TEXT, TURN_END, TURN_START
from tests.support.gguf_files import rewrite, tokenizer_metadata

NORMAL, CONTROL, ADDED = TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED
TEXTS = [
    "I'M sure we've 1234567 apples,  3 pears\n\n1. and\tmore   \r\n",
    " naïve cafe\u0301 ½ 你好 🦙\u200b\x00",
    "<|im_start|>user\n  x<|im_end|> <|im_",
    "",
]


def load(name, **options):
    return Tokenizer.load(fetch_model(str(name), None, weights=False, **options).folder)


@pytest.fixture
def file_with(converted, tmp_path):
    return lambda metadata, name="llama": rewrite(
        converted / f"{name}.gguf", tmp_path / "a.gguf", metadata=metadata
    )


@pytest.fixture
def tiny_tokens(converted):
    return [token for _, token in sorted(load(converted / "llama").tokens().items())]


def test_smollm2_has_the_ids_of_its_original_and_takes_its_heads(smollm, file_with):
    source = ModelSource.open(smollm)
    original = Tokenizer.load(source.folder)
    model = json.loads(original.as_json())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [CONTROL if i in original.special_tokens else NORMAL for i in range(len(tokens))]
    merges = [" ".join(pair) for pair in model["merges"]]
    found = load(file_with(tokenizer_metadata(tokens, types, pre="smollm", merges=merges)))
    for text in TEXTS:
        assert found.encode(text) == original.encode(text)
    assert TargetTraits.of(source.config, found) == TargetTraits.of(source.config, original)


@pytest.mark.parametrize("name", MODELS)  # transformers checks the config too.
def test_a_converted_tokenizer_has_the_fingerprint_of_its_original(converted, name):
    found, original = load(converted / f"{name}.gguf"), load(converted / name)
    assert (found.fingerprint, found.tokens(False)) == (
        original.fingerprint,
        original.tokens(False),
    )
    assert [found.encode(text) for text in TEXTS] == [original.encode(text) for text in TEXTS]


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", ["I", "'", "M", " aB", " 1234", " e", "\u0301/", "\n"]),
        ("llama-bpe", ["I", "'M", " aB", " ", "123", "4", " e", "\u0301/\n"]),
        ("qwen2", ["I", "'M", " aB", " ", *"1234", " e", "\u0301/\n"]),
        ("qwen35", ["I", "'M", " aB", " ", *"1234", " e\u0301", "/\n"]),
        ("tekken", ["I", "'M", " a", "B", " ", *"1234", " e\u0301", "/\n"]),
    ],
)
def test_each_rule_splits_its_own_way(file_with, pre, pieces):
    backend, text = load(file_with({"tokenizer.ggml.pre": pre}))._backend, "".join(pieces)
    assert [text[a:b] for _, (a, b) in backend.pre_tokenizer.pre_tokenize_str(text)] == pieces


@pytest.mark.parametrize("name", ["llama", "qwen2"])  # transformers rebuilds a Qwen2's.
@pytest.mark.parametrize(
    ("pre", "adds", "expected"),
    [
        ("llama-bpe", None, True),
        ("llama-bpe", False, False),
        ("qwen2", None, False),
        ("qwen2", True, True),
    ],
)
def test_the_start_token_is_added_as_the_file_asks_and_once(file_with, name, pre, adds, expected):
    keys = {"pre": pre, "add_bos_token": adds, "bos_token_id": END_OF_TEXT}
    tokenizer = load(file_with({f"tokenizer.ggml.{key}": x for key, x in keys.items()}, name))
    assert tokenizer.encode("a") == [END_OF_TEXT] * expected + [97]
    assert tokenizer.encode("<|endoftext|>a") == [END_OF_TEXT, 97]


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(file_with, adds_space):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3, "  ": -1000}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *pieces]
    types = [TokenType.UNKNOWN, CONTROL, CONTROL, *[TokenType.BYTE] * 2, *[NORMAL] * 7, ADDED]
    keys = {"model": "llama", "bos_token_id": 1, "eos_token_id": 2, "add_space_prefix": adds_space}
    scores = [0.0] * 5 + [float(score) for score in pieces.values()]
    tokenizer = load(file_with(tokenizer_metadata(tokens, types, scores=scores, **keys)))
    text = "abc abé" if adds_space else "abc abé   c"
    ids = tokenizer.encode(text)
    middle = ["bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    expected = ["<s>", "▁a", *middle] if adds_space else ["<s>", "a", *middle, "▁▁", "▁", "c"]
    assert [tokenizer.id_to_token(i) for i in ids] == expected
    assert tokenizer.decode(ids) == text


def test_marks_that_the_file_lists_as_plain_tokens_stay_whole(file_with):
    file = file_with({"tokenizer.ggml.token_type": [int(NORMAL)] * 259})
    assert load(file).encode("<|im_start|>a<|im_end|>") == [TURN_START, 97, TURN_END]
    assert load(file).end_tokens == (TURN_END,)


def test_padding_is_no_token_and_an_end_token_past_the_vocabulary_is_none(file_with, tiny_tokens):
    tokens = [*tiny_tokens[:256], "[PAD256]", "<|im_end|>", "[PAD258]"]
    types = [*[NORMAL] * 256, TokenType.UNUSED, CONTROL, ADDED]
    file = file_with(tokenizer_metadata(tokens, types, eos_token_id=32000, padding_token_id=258))
    assert load(file).encode("<|im_end|>[PAD258]") == [257, *b"[PAD258]"]
    assert fetch_model(str(file), None, weights=False).config.end_tokens == (257,)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"tokenizer.ggml.pre": "falcon"}, "splitting as falcon"),
        ({"tokenizer.ggml.pre": None}, "splitting as it does not say"),
        ({"tokenizer.ggml.model": "bert"}, r"unknown kind \(bert"),
        ({"tokenizer.ggml.merges": ["a b"]}, "merges tokens that it does not have"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_comes_from_elsewhere(
    converted, file_with, metadata, message
):
    file, original = str(file_with(metadata)), str(converted / "llama")
    with pytest.raises(SpecformerError, match=f"{message}.*Set tokenizer to the model"):
        load(file)
    model = ModelSource.open(file, tokenizer=original)
    tokenizer = Tokenizer.load(model.folder)
    assert tokenizer.fingerprint == load(original).fingerprint
    assert DraftModelSource.open(file, model, tokenizer).model.config == model.config


def test_another_models_tokenizer_needs_no_config_but_the_same_tokens(converted, tmp_path):
    folder = shutil.copytree(
        converted / "llama", tmp_path / "a", ignore=shutil.ignore_patterns("config.json")
    )
    (folder / "chat_template.jinja").write_text("mended")
    values = json.loads((folder / "tokenizer.json").read_text())
    for model in converted / "llama.gguf", converted / "llama":
        assert load(model, tokenizer=str(folder)).render([]) == "mended"
    values["model"]["vocab"] = {token: 255 - i for token, i in values["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(values))
    for model in converted / "llama.gguf", converted / "llama":
        with pytest.raises(SpecformerError, match=r"is not that of .*: token 0 is"):
            load(model, tokenizer=str(folder))
    with pytest.raises(SpecformerError, match=r"has no tokenizer\.json"):
        load(converted / "llama", tokenizer=str(tmp_path))
