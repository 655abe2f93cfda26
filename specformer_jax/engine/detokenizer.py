"""Turns tokens into text as they come, holding back whatever may still change."""

from collections.abc import Sequence

from specformer_jax.data.tokenizer import Tokenizer

UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Adds stop strings, and a last broken character, to the tokenizer's `DecodeStream`."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._step = tokenizer.decode_stream()
        self._held: list[int] = []  # Tokens for which the stream has given no text yet.
        self._released = 0
        self.text = ""
        self.stopped = False

    def push(self, token: int) -> None:
        """Sets `stopped`, and cuts `text`, if the token completes a stop string."""
        before = len(self.text)
        self._held.append(token)
        if piece := self._next_piece(int(token)):
            self.text += piece
            self._held.clear()
        if self._stops:
            # A token that ends inside a character is held, yet its start may complete a stop.
            text = self.text + self._tokenizer.decode(self._held).rstrip(UNFINISHED)
            found = (text.find(stop, max(before - len(stop) + 1, 0)) for stop in self._stops)
            if starts := [start for start in found if start >= 0]:
                self.text, self.stopped = text[: min(starts)], True

    def release(self, final: bool) -> str:
        """The text not yet released. Until `final`, never half a character or a stop's start."""
        if final and not self.stopped:
            self.text += self._tokenizer.decode(self._held)
        end = len(self.text) - (0 if final else self._possible_stop())
        piece, self._released = self.text[self._released : end], end
        return piece

    def _next_piece(self, token: int) -> str | None:
        try:
            return self._step(token)
        except Exception:  # The library has no class for its errors.
            # With byte fallback a stray byte spoils the characters before it, which the stream
            # has given already. It cannot go on from there, so a new one does.
            self._step = self._tokenizer.decode_stream()
            self._step(token)
            return self._tokenizer.decode(self._held)

    def _possible_stop(self) -> int:
        """The length of the longest end of the text that a stop string starts with."""
        held = self.text[self._released :]
        for start in range(len(held)):
            if any(stop.startswith(held[start:]) for stop in self._stops):
                return len(held) - start
        return 0
