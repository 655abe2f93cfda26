"""Keeps the control tokens that stand in a conversation apart from those of its template.

Before rendering, each is wrapped in two markers. What is wrapped is later encoded as plain text.
The ids are those of transformers' `sanitize_control_tokens`, but an assistant's turn keeps the
tokens that a model writes within a turn, such as `<think>`.
"""

import functools
import re
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import tokenizers

from specformer_jax.tokenizer.marks import MARKS
from specformer_jax.tokenizer.prompt import REASONING_KEYS, Message
from specformer_jax.tokenizer.tokenizer_files import Description
from specformer_jax.tokenizer.turn_marks import TurnMarks

# Digits, which no filter of a template changes. `tojson` and `string` may escape other markers.
_START, _END = (f"{secrets.randbelow(10**24):024}" for _ in range(2))
_MARKER = re.compile(f"{_START}|{_END}")


class ControlTokens:
    """The special tokens, and the other added ones that a template writes."""

    def __init__(
        self, backend: tokenizers.Tokenizer, about: Description, turn_marks: TurnMarks | None
    ) -> None:
        written = "\0".join(
            [about.template or "", about.tool_template or "", *about.control_tokens]
        )
        ids = {
            token.content: index
            for index, token in backend.get_added_tokens_decoder().items()
            if token.special or (token.content in written and not token.content.isspace())
        }
        of_turns = ids.keys() - MARKS
        if turn_marks:
            between = [*turn_marks.openings, turn_marks.to_user, turn_marks.to_any_answer]
            between_turns = "\0".join([*between, *about.special_tokens.values()])
            of_turns = {token for token in of_turns if token in between_turns}
        # Of the tokens that set turns and texts apart.
        self.turn_ids = [ids[token] for token in of_turns]
        self._backend, self._any, self._of_turns = backend, _pattern_of(ids), _pattern_of(of_turns)
        # A template that cuts a text may leave a marker alone.
        self._escaped = re.compile(f"{_START}({self._any.pattern}){_END}|{_MARKER.pattern}")
        starts = {token[0] for token in ids if not token[0].isalnum()}
        self._token_or_start = re.compile(f"({self._any.pattern})|{_pattern_of(starts).pattern}")
        self._as_text = functools.cache(self._encode_as_text)

    def escape(self, value: Any) -> Any:
        """In every string of a JSON value, keys included."""
        return _in_strings(value, functools.partial(_wrap, self._any))

    def escape_message(self, message: Message) -> Message:
        pattern = self._of_turns if message.role == "assistant" else self._any
        details = self.escape(message.details)
        for key in REASONING_KEYS:
            if isinstance(thinking := message.details.get(key), str):
                details[key] = _wrap(pattern, thinking)
        return replace(message, content=_wrap(pattern, message.content), details=details)

    def without_fragments(self, value: Any) -> Any:
        """With a letter for each character, such as `<`, at which an edit could begin a token."""
        return _in_strings(
            value, functools.partial(self._token_or_start.sub, lambda x: x[1] or "x")
        )

    def count(self, text: str) -> Counter[str]:
        """Those that are not escaped."""
        return Counter(self._any.findall(self._escaped.sub(" ", text)))

    def encode(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """`encode` gives the ids of the text between the escaped tokens."""
        first, *rest = self._escaped.split(text)
        ids = encode(first)
        for token, following in zip(rest[::2], rest[1::2], strict=True):
            ids += self._as_text(token) if token else []
            ids += _within_text(following, encode) if following else []
        return ids

    def _encode_as_text(self, token: str) -> list[int]:
        ids = _within_text(token, self._without_added_tokens)
        if self._backend.token_to_id(token) not in ids:
            return ids
        # The vocabulary itself has it as a word.
        return [i for letter in token for i in _within_text(letter, self._without_added_tokens)]

    def _without_added_tokens(self, text: str) -> list[int]:
        backend = self._backend
        if backend.normalizer is not None:
            text = backend.normalizer.normalize_str(text)
        words = [text]
        if backend.pre_tokenizer is not None:
            words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
        return [token.id for word in words for token in backend.model.tokenize(word)]


def unescape(text: str) -> str:
    return _MARKER.sub("", text)


def _pattern_of(tokens: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _in_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Message):
        return Message(value.role, *_in_strings([value.content, value.details], change))
    if isinstance(value, Mapping):
        return dict(_in_strings(list(value.items()), change))
    if isinstance(value, list | tuple):
        items = [_in_strings(item, change) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value


def _wrap(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda token: _START + token[0] + _END, text)


def _within_text(piece: str, encode: Callable[[str], list[int]]) -> list[int]:
    """Without the space that SentencePiece puts before a text."""
    line_break, ids = encode("\n"), encode("\n" + piece)
    return ids[len(line_break) :] if ids[: len(line_break)] == line_break else encode(piece)
