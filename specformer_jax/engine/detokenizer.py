"""Turns tokens into text as they come, holding back whatever may still change."""

from collections.abc import Callable, Sequence

UNFINISHED = "\N{REPLACEMENT CHARACTER}"
# Decoders treat a text's first token specially, so a few earlier ones are decoded along.
CONTEXT_TOKENS = 4


class TextStream:
    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str]) -> None:
        self._decode = decode
        self._stops = stops
        self._window: list[int] = []
        self._window_read = 0  # Characters of the window's text that are in `text` already.
        self._unfinished = ""
        self._released = 0
        self.text = ""
        self.stopped = False

    def push(self, token: int) -> None:
        """Sets `stopped`, and cuts `text`, if the token completes a stop string."""
        self._window.append(token)
        decoded = self._decode(self._window)
        whole = decoded.rstrip(UNFINISHED)
        self._unfinished = decoded[max(len(whole), self._window_read) :]
        self._append(whole[self._window_read :])
        self._window_read = max(len(whole), self._window_read)
        if not self._unfinished and len(self._window) > 2 * CONTEXT_TOKENS:
            context = self._decode(self._window[-CONTEXT_TOKENS:])
            if context and not context.startswith(UNFINISHED):
                self._window, self._window_read = self._window[-CONTEXT_TOKENS:], len(context)

    def release(self, final: bool) -> str:
        """The text not yet released. Until `final`, never half a character or a stop's start."""
        if final and not self.stopped:
            self.text += self._unfinished
        end = len(self.text) - (0 if final else self._possible_stop())
        piece, self._released = self.text[self._released : end], end
        return piece

    def _append(self, piece: str) -> None:
        before = len(self.text)
        self.text += piece
        found = (self.text.find(stop, max(before - len(stop) + 1, 0)) for stop in self._stops)
        if starts := [start for start in found if start >= 0]:
            self.text, self.stopped = self.text[: min(starts)], True

    def _possible_stop(self) -> int:
        """The length of the longest end of the text that a stop string starts with."""
        held = self.text[self._released :]
        for start in range(len(held)):
            if any(stop.startswith(held[start:]) for stop in self._stops):
                return len(held) - start
        return 0
