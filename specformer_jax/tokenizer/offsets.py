"""Where each token stands in a text, and how it reads there."""

from collections.abc import Sequence
from typing import NamedTuple

from specformer_jax.tokenizer.detokenizer import Detokenizer
from specformer_jax.tokenizer.tokenizer import Tokenizer


class PlacedToken(NamedTuple):
    # The characters that began before it.
    offset: int
    # Without the space that SentencePiece puts before a text.
    text: str


class TokenAligner:
    """For a text that is decoded from its tokens, which come one by one."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int] = (), with_special: bool = False
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt, with_special)
        self._length = self._offset = 0

    def place(self, token: int, own_text: str) -> PlacedToken:
        offset, piece = self._offset, self._detokenizer.push(token)
        self._length += len(piece)
        self._offset = self._length + self._detokenizer.is_within_character
        return PlacedToken(offset, piece if own_text == " " + piece else own_text)


def place_in_text(tokenizer: Tokenizer, text: str, own_texts: Sequence[str]) -> list[PlacedToken]:
    """For the tokens that `encode` gives. They need not decode to the same text."""
    placed, offset = [], 0
    for own_text, end in zip(own_texts, tokenizer.token_ends(text), strict=True):
        if own_text.startswith(" ") and not text.startswith(" ", offset):
            own_text = own_text[1:]
        placed.append(PlacedToken(offset, own_text))
        offset = max(offset, end) if own_text else offset
    return placed
