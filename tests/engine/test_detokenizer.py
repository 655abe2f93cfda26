"""Streamed text against decoding all tokens at once."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from specformer_jax.data.tokenizer import Tokenizer
from specformer_jax.engine.detokenizer import UNFINISHED, TextStream
from tests.support.checkpoints import TURN_START

TEXTS = st.text("ab é中🙂", max_size=40)
STOPS = st.lists(st.text("ab é🙂", min_size=1, max_size=4), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def decode_bytes(tiny_model):
    return Tokenizer.load(tiny_model).decode


def pieces_of(decode, tokens, stops=()):
    """What is released after each token, and at the end."""
    stream, pieces = TextStream(decode, stops), []
    for token in tokens:
        stream.push(token)
        if stream.stopped:
            break
        pieces.append(stream.release(final=False))
    pieces.append(stream.release(final=True))
    assert "".join(pieces) == stream.text
    return pieces


@given(text=TEXTS)
def test_each_character_comes_whole_and_at_once(decode_bytes, text):
    expected = [piece for c in text for piece in [""] * (len(c.encode()) - 1) + [c]]
    assert pieces_of(decode_bytes, text.encode()) == [*expected, ""]


@settings(max_examples=300)
@given(tokens=st.lists(st.sampled_from([*"a é中🙂".encode(), 0xFF, TURN_START, 300]), max_size=40))
def test_broken_characters_and_invisible_tokens_add_up_too(decode_bytes, tokens):
    assert "".join(pieces_of(decode_bytes, tokens)) == decode_bytes(tokens)


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["▁", "▁a", "b", "<s>", "é", "🙂"]), min_size=8, max_size=40))
def test_a_decoder_that_strips_the_first_space_and_falls_back_on_bytes(words):
    decoders = tokenizers.decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokens = []
    for word in words:
        tokens += [f"<0x{byte:X}>" for byte in word.encode()] if word in "é🙂" else [word]

    def decode(tokens):
        return decoder.decode([token for token in tokens if token != "<s>"])

    pieces = pieces_of(decode, tokens)
    assert "".join(pieces) == decode(tokens)
    assert UNFINISHED not in "".join(pieces)


@settings(max_examples=400)
@given(TEXTS, STOPS, st.integers(1, 6))
def test_text_ends_before_the_earliest_stop_and_never_shows_its_start(text, stops, token_size):
    data = text.encode()
    tokens = [data[i : i + token_size] for i in range(0, len(data), token_size)]
    pieces = pieces_of(lambda tokens: b"".join(tokens).decode(errors="replace"), tokens, stops)

    for count in range(1, len(tokens) + 1):
        so_far, shown = b"".join(tokens[:count]).decode(errors="ignore"), "".join(pieces[:count])
        if starts := [so_far.index(stop) for stop in stops if stop in so_far]:
            assert (shown, len(pieces)) == (so_far[: min(starts)], count)
            return
        tails = (so_far[i:] for i in range(len(so_far) + 1))
        held = next(tail for tail in tails if any(stop.startswith(tail) for stop in stops))
        assert shown + held == so_far
    assert "".join(pieces) == text
