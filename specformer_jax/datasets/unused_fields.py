"""Tells the user what their records say that has no effect."""

import logging

from specformer_jax.tokenizer.prompt import Prompt
from specformer_jax.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MOST_NAMES = 30


class UnusedFields:
    def __init__(self, tokenizer: Tokenizer, raw: bool) -> None:
        self._tokenizer, self._raw = tokenizer, raw
        self._is_told: dict[str, bool] = {}

    def note(self, prompt: Prompt) -> None:
        for name in (*self._tokenizer.ignored_fields(prompt, self._raw), *prompt.unused_fields):
            if len(self._is_told) <= MOST_NAMES:
                self._is_told.setdefault(" ".join(name[:40].split()), False)

    def report(self) -> None:
        """One line, which names no field a second time."""
        names = [name for name, is_told in self._is_told.items() if not is_told]
        if names:
            more = " and more" if len(names) > MOST_NAMES else ""
            log.warning("Fields that were not used: %s%s.", ", ".join(names[:MOST_NAMES]), more)
        self._is_told = dict.fromkeys(self._is_told, True)
