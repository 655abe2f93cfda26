"""A GGUF file's tokenizer, as the files that transformers reads."""

import json
import re
from typing import NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from specformer_jax.errors import SpecformerError, setting
from specformer_jax.models.quantization.gguf.file import GgufFile

Merges = list[tuple[str, str]]

_SPACE = "▁"  # SentencePiece's.
_MARK = re.compile(r"<[|/]?\w+\|?>")
_ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one end token, where its model's generation_config.json may have listed these too.
_END_TOKENS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"}
_END_TOKENS |= {"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"}  # Gemma's.


class _Splitting(NamedTuple):
    """What a byte-level tokenizer does before its merges. The file has only a name for it."""

    # None: GPT-2's.
    pattern: str | None = None
    digits_first: bool = False
    composes: bool = False
    # A word that is in the vocabulary is one token, even if no merges lead to it.
    ignore_merges: bool = False
    # For a file that does not say.
    adds_start: bool = False
    # That of the original models, by which transformers rebuilds their steps.
    class_name: str = "TokenizersBackend"


_ENDINGS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = _ENDINGS + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _ENDINGS + "|" + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN3_5 = _ENDINGS + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN = _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
# By `tokenizer.ggml.pre`.
_SPLITTINGS = {
    "gpt-2": _Splitting(),
    **dict.fromkeys(
        ["smollm", "starcoder", "refact"], _Splitting(digits_first=True, class_name="GPT2Tokenizer")
    ),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3"],
        _Splitting(_LLAMA3, ignore_merges=True, adds_start=True),
    ),
    "smaug-bpe": _Splitting(_LLAMA3, ignore_merges=True),  # SmolLM3's.
    "dbrx": _Splitting(_LLAMA3),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting(_QWEN2, composes=True)),
    "qwen35": _Splitting(_QWEN3_5, composes=True),
    **dict.fromkeys(
        ["tekken", "pixtral"], _Splitting(_TEKKEN, ignore_merges=True, adds_start=True)
    ),
}


def tokenizer_files(file: GgufFile) -> dict[str, str]:
    """The text of each, by its name. A file without a tokenizer has none."""
    if "tokenizer.ggml.tokens" not in file.metadata:
        return {}
    tokens, types = _tokens(file)
    special = {role: tokens[i] for role, i in _roles(file, tokens).items() if types[i] in _ADDED}
    splitting = _SPLITTINGS.get(file.metadata.get("tokenizer.ggml.pre", ""), _Splitting())
    # A role that is left out would get its class's default, as a new token.
    config = {"tokenizer_class": splitting.class_name, **dict.fromkeys(_ROLES), **special}
    files = {
        "tokenizer.json": _build(file, tokens, types, special).to_str(),
        "tokenizer_config.json": json.dumps(config),
        "chat_template.jinja": file.metadata.get("tokenizer.chat_template"),
        "additional_chat_templates/tool_use.jinja": file.metadata.get(
            "tokenizer.chat_template.tool_use"
        ),
    }
    return {name: text for name, text in files.items() if text}


def end_tokens(file: GgufFile, vocab_size: int) -> list[int]:
    named = (file.metadata.get(f"tokenizer.ggml.{x}_token_id", -1) for x in ("eos", "eot", "eom"))
    ends = [index for index in named if 0 <= index < vocab_size]
    if "tokenizer.ggml.tokens" in file.metadata:
        tokens, types = _tokens(file)
        ends += [i for i, x in enumerate(tokens) if x in _END_TOKENS and types[i] in _ADDED]
    return list(dict.fromkeys(ends))


def _tokens(file: GgufFile) -> tuple[list[str], list[int]]:
    """Without those at the end that only pad the embedding."""
    tokens = file.strings("tokenizer.ggml.tokens")
    types = file.metadata["tokenizer.ggml.token_type"].tolist()
    if len(types) != len(tokens):
        raise ValueError(f"it has {len(tokens)} tokens, and types for {len(types)}")
    while types[-1] == TokenType.UNUSED or tokens[-1] == f"[PAD{len(tokens) - 1}]":
        del tokens[-1], types[-1]
    # Many fine-tunes' files list their template's marks as plain tokens, which would be split.
    marks = {tokens[i] for i in _roles(file, tokens).values() if _MARK.fullmatch(tokens[i])}
    marks.update(_MARK.findall(file.metadata.get("tokenizer.chat_template", "")))
    for i, token in enumerate(tokens):
        if token in marks and types[i] == TokenType.NORMAL:
            types[i] = TokenType.CONTROL
    return tokens, types


def _roles(file: GgufFile, tokens: list[str]) -> dict[str, int]:
    named = {
        role: file.metadata.get(f"tokenizer.ggml.{x}_token_id", -1) for role, x in _ROLES.items()
    }
    return {role: index for role, index in named.items() if 0 <= index < len(tokens)}


def _build(
    file: GgufFile, tokens: list[str], types: list[int], special: dict[str, str]
) -> Tokenizer:
    kind, pre = file.metadata["tokenizer.ggml.model"], file.metadata.get("tokenizer.ggml.pre")
    has_pieces = kind in ("llama", "gemma4")
    if has_pieces:  # The converter writes the spaces of added tokens as they are typed.
        tokens = [token.replace(" ", _SPACE) for token in tokens]
    # As in the original, the added tokens at the end are no part of the vocabulary proper.
    size = max(i for i, token_type in enumerate(types) if token_type not in _ADDED) + 1
    vocabulary = {token: i for i, token in enumerate(tokens[:size])}
    if has_pieces:
        merges = (
            _merges(file, vocabulary)
            if kind == "gemma4"
            else _merges_by_score(file, vocabulary, types)
        )
        tokenizer, adds_start = _sentencepiece(file, vocabulary, types, merges), True
    elif kind == "gpt2" and pre in _SPLITTINGS:
        tokenizer = _byte_level(file, vocabulary, _SPLITTINGS[pre])
        adds_start = _SPLITTINGS[pre].adds_start
    else:
        raise _unusable(f"is of an unknown kind ({kind}, splitting as {pre or 'it does not say'})")
    added = {i: token for i, token in enumerate(tokens) if types[i] in _ADDED}
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=types[i] != TokenType.USER_DEFINED,
                normalized=has_pieces and _SPACE in token,
            )
            for i, token in added.items()
        ]
    )
    if moved := [token for i, token in added.items() if tokenizer.token_to_id(token) != i]:
        raise _unusable(f"has several ids for a token at or before {moved[0]!r}")
    first, last = (
        [special[role]] if role in special and file.metadata.get(key, default) else []
        for role, key, default in (
            ("bos_token", "tokenizer.ggml.add_bos_token", adds_start),
            ("eos_token", "tokenizer.ggml.add_eos_token", False),
        )
    )
    ids = [(token, tokenizer.token_to_id(token)) for token in {*first, *last}]
    tokenizer.post_processor = TemplateProcessing([*first, "$A", *last], special_tokens=ids)
    return tokenizer


def _byte_level(file: GgufFile, vocabulary: dict[str, int], splitting: _Splitting) -> Tokenizer:
    merges = _merges(file, vocabulary)
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=splitting.ignore_merges))
    steps: list[pre_tokenizers.PreTokenizer] = []
    if splitting.digits_first:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(
    file: GgufFile, vocabulary: dict[str, int], types: list[int], merges: Merges
) -> Tokenizer:
    unknown = next((x for x, i in vocabulary.items() if types[i] == TokenType.UNKNOWN), None)
    model = BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.metadata.get("tokenizer.ggml.add_space_prefix", True):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
        steps.append(decoders.Strip(" ", left=1))
    else:
        tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _merges(file: GgufFile, vocabulary: dict[str, int]) -> Merges:
    merges = [merge.partition(" ")[::2] for merge in file.strings("tokenizer.ggml.merges")]
    if not merges and any(len(token) == 2 for token in vocabulary):
        raise _unusable("has no merges")
    if any(x not in vocabulary for left, right in merges for x in (left, right, left + right)):
        raise _unusable("merges tokens that it does not have")
    return merges


def _merges_by_score(file: GgufFile, vocabulary: dict[str, int], types: list[int]) -> Merges:
    """SentencePiece joins any two neighbours that make a token, the one of the best score first."""
    scores = file.metadata["tokenizer.ggml.scores"]
    pieces = {token: i for token, i in vocabulary.items() if types[i] == TokenType.NORMAL}
    ranked = sorted(pieces, key=lambda token: -scores[pieces[token]])
    return [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def _unusable(fault: str) -> SpecformerError:
    return SpecformerError(
        f"its tokenizer {fault}. Set {setting('tokenizer')} to the model that it was made from."
    )
