"""How many tokens of an answer are thinking, and the tokens that close it at a limit."""

import bisect
from collections.abc import Sequence

from specformer_jax.tokenizer.detokenizer import Detokenizer
from specformer_jax.tokenizer.marks import CHANNEL_CLOSING, THINK_CLOSING
from specformer_jax.tokenizer.thinking import Thinking, ThinkingParser
from specformer_jax.tokenizer.tokenizer import Tokenizer


class ThinkingBudget:
    """`answer` is read as it grows. What is forced depends on its tokens alone."""

    def __init__(
        self, tokenizer: Tokenizer, thinking: Thinking, budget: int, answer: Sequence[int]
    ) -> None:
        self._budget, self._answer, self._read = budget, answer, 0
        self._closing = tokenizer.encode(f"\n{thinking.marks.closing}", add_special_tokens=False)
        self._detokenizer, self._parser = Detokenizer(tokenizer), ThinkingParser(thinking)

    def next_check(self) -> int | None:
        """The answer's length at which decoding must pause, since a token may then be forced."""
        return None if self._caught_up().is_over else max(self._budget, len(self._answer) + 1)

    def forced_token(self) -> int | None:
        if len(self._answer) < self._budget or not self._caught_up().is_open:
            return None
        beyond, closing = list(self._answer[self._budget :]), self._closing
        written = (n for n in range(1, len(closing)) if beyond[-n:] == closing[:n])
        return closing[max(written, default=0)]

    def _caught_up(self) -> ThinkingParser:
        while self._read < len(self._answer) and not self._parser.is_over:
            self._parser.feed(self._detokenizer.push(self._answer[self._read]))
            self._read += 1
        return self._parser


def count_thinking_tokens(answer: Sequence[int], tokenizer: Tokenizer) -> int:
    """Of an answer that begins with thinking. The marks count too."""
    closing = CHANNEL_CLOSING if tokenizer.thinks_in_a_channel else THINK_CLOSING

    def is_closed(length: int) -> bool:
        return closing in tokenizer.decode(answer[:length])

    return bisect.bisect_left(range(len(answer)), True, key=is_closed)
