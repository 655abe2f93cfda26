"""Streamed text against decoding all tokens at once."""

import sys

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

from specformer_jax.tokenizer.detokenizer import UNFINISHED
from specformer_jax.tokenizer.output_text import OutputText
from specformer_jax.tokenizer.thinking import Thinking
from specformer_jax.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import TURN_END, TURN_START
from tests.support.sentencepiece import sentencepiece_tokenizer
from tests.support.tools import with_marks

TEXTS = st.text("ab é中🙂", max_size=40)
STOPS = st.lists(st.text("ab é🙂", min_size=1, max_size=4), min_size=1, max_size=3)
WORDS = ["▁", "▁a", "b", "<s>"]


@pytest.fixture(scope="module")
def byte_level(tiny_model):
    return Tokenizer.load(tiny_model)


@pytest.fixture(scope="module")
def sentencepiece():
    return sentencepiece_tokenizer(WORDS)


def sentencepiece_tokens(*words):
    return [t for w in words for t in ([256 + WORDS.index(w)] if w in WORDS else w.encode())]


def tokenizer_of(names, decoder):
    vocabulary = {name: token for token, name in enumerate(names)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.add_special_tokens(["<s>"])
    backend.decoder = decoder
    return Tokenizer(backend, None, {})


def pieces_of(tokenizer, tokens, stops=(), prompt=(), thinking=Thinking.NONE):
    """What is released after each token, and at the end."""
    stream, pieces = OutputText(tokenizer, stops, prompt, thinking), []
    for token in tokens:
        stream.push(token)
        if stream.stopped:
            break
        pieces.append(stream.release(final=False))
    pieces.append(stream.release(final=True))
    assert "".join(pieces) == stream.text
    return pieces


@given(text=TEXTS)
def test_each_character_comes_whole_and_at_once(byte_level, text):
    expected = [piece for c in text for piece in [""] * (len(c.encode()) - 1) + [c]]
    assert pieces_of(byte_level, text.encode()) == [*expected, ""]


@settings(max_examples=300)
@given(tokens=st.lists(st.sampled_from([*"a é中🙂".encode(), 0xFF, TURN_START, 300]), max_size=40))
def test_broken_characters_and_invisible_tokens_add_up_too(byte_level, tokens):
    assert "".join(pieces_of(byte_level, tokens)) == byte_level.decode(tokens)


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*WORDS, "é", "🙂"]), min_size=8, max_size=40))
def test_a_decoder_that_strips_the_first_space_and_falls_back_on_bytes(sentencepiece, words):
    tokens = sentencepiece_tokens(*words)
    pieces = pieces_of(sentencepiece, tokens)
    assert "".join(pieces) == sentencepiece.decode(tokens)
    assert UNFINISHED not in "".join(pieces)


def test_a_stray_byte_spoils_only_itself(sentencepiece):
    tokens = [*"é".encode(), 0xFF, *sentencepiece_tokens("▁a", "▁a", "é"), 0xC3]
    assert "".join(pieces_of(sentencepiece, tokens)) == f"é{UNFINISHED} a aé{UNFINISHED}"


@settings(max_examples=200)
@given(*[st.lists(st.sampled_from([*WORDS, "é", "🙂"]), max_size=8)] * 2)
def test_an_answer_reads_as_it_does_after_its_prompt(sentencepiece, asked, said):
    prompt, answer = sentencepiece_tokens(*asked), sentencepiece_tokens(*said)
    text = "".join(pieces_of(sentencepiece, answer, prompt=prompt))
    assert sentencepiece.decode(prompt) + text == sentencepiece.decode(prompt + answer)


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_character_cut_by_the_cap_or_by_the_prompts_end(request, kind, cut):
    tokenizer, face = request.getfixturevalue(kind), list("🙂".encode())
    whole = list("中文".encode() * 4)
    capped = "".join(pieces_of(tokenizer, whole + face[:cut]))
    assert capped == "中文" * 4 + tokenizer.decode(face[:cut])
    assert "".join(pieces_of(tokenizer, face[cut:] + whole, prompt=whole + face[:cut])) == (
        "🙂" + "中文" * 4
    )


def test_the_prompt_neither_shows_in_the_answer_nor_stops_it(byte_level):
    prompt = list(f"ab{UNFINISHED}".encode())
    assert "".join(pieces_of(byte_level, b"cd", ["ab", "bc"], prompt)) == "cd"


@pytest.mark.parametrize(
    ("stop", "pieces"),
    [
        ("<|im_start|>", ["a", "\n", ""]),
        ("\n<|im_start|>", ["a", "", ""]),
        ("<|im_start|>us", ["a", "\n", "", "", ""]),
        ("\nus", ["a", "", "", "", ""]),
        ("\n<|im_start|>x", ["a", "", "", "\nu", "s", ""]),
    ],
)
def test_a_stop_matches_with_or_without_special_tokens(byte_level, stop, pieces):
    assert pieces_of(byte_level, [*b"a\n", TURN_START, *b"us"], [stop]) == pieces


@settings(max_examples=400)
@given(TEXTS, STOPS, st.integers(1, 6))
def test_text_ends_before_the_earliest_stop_and_never_shows_its_start(text, stops, token_size):
    data = text.encode()
    tokens = [data[i : i + token_size] for i in range(0, len(data), token_size)]
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    characters = "".join(piece for piece, _ in splitter.pre_tokenize_str(text))
    names = [characters[i : i + token_size] for i in range(0, len(data), token_size)]
    tokenizer = tokenizer_of(dict.fromkeys(names), decoders.ByteLevel())
    pieces = pieces_of(tokenizer, [list(dict.fromkeys(names)).index(n) for n in names], stops)

    for count in range(1, len(tokens) + 1):
        so_far, shown = b"".join(tokens[:count]).decode(errors="ignore"), "".join(pieces[:count])
        if starts := [so_far.index(stop) for stop in stops if stop in so_far]:
            assert (shown, len(pieces)) == (so_far[: min(starts)], count)
            return
        tails = (so_far[i:] for i in range(len(so_far) + 1))
        held = next(tail for tail in tails if any(stop.startswith(tail) for stop in stops))
        ends_whole = len(so_far.encode()) == min(count * token_size, len(data))
        assert shown + held == so_far if ends_whole else so_far.removesuffix(held).startswith(shown)
    assert "".join(pieces) == text


@pytest.mark.parametrize("marks", ["text", "tokens", "special tokens"])
@pytest.mark.parametrize(
    ("thinking", "stops", "text", "expected"),
    [
        (Thinking.OPTIONAL, ["."], "<think>Hm.</think>So. No", "<think>Hm.</think>So"),
        (Thinking.OPTIONAL, ["\n", "<"], "\n<think>\n</think>\n\nA\nB", "\n<think>\n</think>\n\nA"),
        (Thinking.OPTIONAL, ["\n"], "\nA", ""),
        (Thinking.OPTIONAL, ["th"], "<this", "<"),
        (Thinking.OPTIONAL, ["."], "A <think>.", "A <think>"),
        (Thinking.BEGUN, ["."], "Hm.</think>So.", "Hm.</think>So"),
        (Thinking.BEGUN, ["</think>"], "Hm.</think>So.", "Hm."),
        (Thinking.BEGUN, ["<|im_start|>"], "Hm.<|im_start|>user", "Hm."),
        (Thinking.NONE, ["."], "<think>Hm.", "<think>Hm"),
    ],
)
def test_stop_strings_apply_after_the_thinking(byte_level, marks, thinking, stops, text, expected):
    tokenizer = byte_level if marks == "text" else with_marks(byte_level, marks != "tokens")
    assert "".join(pieces_of(tokenizer, tokenizer.encode(text), stops, (), thinking)) == expected


def test_a_stop_that_came_too_early_does_not_count_once_the_thinking_is_ruled_out(byte_level):
    output = OutputText(byte_level, ["\n"], (), Thinking.OPTIONAL)
    for place, token in enumerate(b"\nA\n"):
        output.push(token, may_stop=place > 0)
    assert (output.text, output.stopped) == ("\nA", True)


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("run", [[TURN_END], [5000], [0xFF], [0xE4], [0xE4, 0xB8], [32]])
def test_ten_times_the_tokens_are_ten_times_the_work(request, kind, run):
    tokenizer = request.getfixturevalue(kind)

    def steps(count):
        """Calls of functions, and tokens that are decoded."""
        counted = []

        def note(frame, event, argument):
            is_decode = event == "call" and frame.f_code.co_name == "decode"
            counted.append(len(frame.f_locals["ids"]) if is_decode else 1)

        sys.setprofile(note)
        try:
            pieces = pieces_of(tokenizer, run * count, ["stop"], (), Thinking.OPTIONAL)
        finally:
            sys.setprofile(None)
        assert "".join(pieces) == tokenizer.decode(run * count)
        return sum(counted)

    assert steps(600) < 13 * steps(60)
