"""Turns tokens into text as they come, holding back whatever may still change."""

from collections.abc import Iterator, Sequence

from specformer_jax.files.text import shared_start
from specformer_jax.tokenizer.tokenizer import Tokenizer

UNFINISHED = "\N{REPLACEMENT CHARACTER}"
# Of the prompt. Decoders treat a text's first token specially, as by dropping its space.
CONTEXT_TOKENS = 16
LONGEST_CHARACTER = 4


class Detokenizer:
    """Adds the prompt's end, stop strings and a last broken character to `DecodeStream`."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], prompt: Sequence[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._step = tokenizer.decode_stream()
        self._held: list[int] = []  # Tokens for which the stream has given no text yet.
        self._of_prompt = ""  # The text of those among them that are the prompt's.
        self._special: list[tuple[int, str]] = []  # Tokens left out of `text`, and where.
        self._released = 0
        for token in self._context(prompt):
            self._next_piece(token)
        self._of_prompt = tokenizer.decode(self._held)
        self.text = ""
        self.stopped = False

    def push(self, token: int, may_stop: bool = True) -> None:
        """Sets `stopped`, and cuts `text`, if the token completes a stop string."""
        before = len(self.text)
        self.text += self._next_piece(int(token))
        if not (self._stops and may_stop):
            return
        # A token that ends inside a character is held, yet its start may complete a stop.
        text = self.text + self._held_text().rstrip(UNFINISHED)
        if spelling := self._tokenizer.special_tokens.get(token):
            self._special.append((len(text), spelling))
        readings = self._readings(text, max(before - max(map(len, self._stops)), 0))
        starts = [
            places[start]
            for reading, places in readings
            for stop in self._stops
            for start in _occurrences(stop, reading)
            if places[start + len(stop) - 1] >= before  # Else it came when it could not stop.
        ]
        if starts:
            self.text, self.stopped = text[: min(starts)], True

    def release(self, final: bool) -> str:
        """The text not yet released. Until `final`, never half a character or a stop's start."""
        if final and not self.stopped:
            self.text += self._held_text()
        end = len(self.text) if final else self._possible_stop()
        piece, self._released = self.text[self._released : end], end
        return piece

    def _context(self, prompt: Sequence[int]) -> list[int]:
        """The prompt's last tokens, from one at which a character starts."""
        special, decode = self._tokenizer.special_tokens, self._tokenizer.decode
        tokens = [int(token) for token in prompt[-CONTEXT_TOKENS:] if token not in special]
        for start in range(min(LONGEST_CHARACTER, len(tokens))):
            ends = range(start + 1, start + LONGEST_CHARACTER + 1)
            if any(UNFINISHED not in decode(tokens[start:end]) for end in ends):
                return tokens[start:]
        return tokens

    def _next_piece(self, token: int) -> str:
        self._held.append(token)
        try:
            piece = self._step(token)
        except Exception:  # The library has no class for its errors.
            # With byte fallback a stray byte spoils the characters before it, which the stream
            # has given already. It cannot go on from there, so a new one does.
            self._step = self._tokenizer.decode_stream()
            self._step(token)
            piece = self._tokenizer.decode(self._held)
        if not piece:
            return ""
        piece, self._held, self._of_prompt = self._after_prompt(piece), [], ""
        return piece

    def _held_text(self) -> str:
        return self._after_prompt(self._tokenizer.decode(self._held))

    def _after_prompt(self, text: str) -> str:
        return text.removeprefix(shared_start(text, self._of_prompt))

    def _readings(self, text: str, start: int) -> Iterator[tuple[str, Sequence[int]]]:
        """The text from `start` without and with special tokens, and each letter's place in it."""
        yield text[start:], range(start, len(text))
        if self._special and self._special[-1][0] >= start:
            letters = [(at, c) for at, spelling in self._special if at >= start for c in spelling]
            letters = sorted([*letters, *enumerate(text[start:], start)], key=lambda pair: pair[0])
            yield "".join(letter for _, letter in letters), [at for at, _ in letters]

    def _possible_stop(self) -> int:
        """Where the longest end of the text begins that a stop string starts with."""
        starts = (
            place
            for reading, places in self._readings(self.text, self._released)
            for index, place in enumerate(places)
            if any(stop.startswith(reading[index:]) for stop in self._stops)
        )
        return min([*starts, len(self.text)])


def _occurrences(part: str, text: str) -> Iterator[int]:
    return (start for start in range(len(text)) if text.startswith(part, start))
