"""Where a text starts to repeat itself without end. Such text would flatter any drafter."""

from collections.abc import Sequence

GRAM = 8
# A repeated gram adds one to the evidence for a loop, and a new gram takes this much away.
FORGIVEN = 0.5
ENOUGH_EVIDENCE = 32
# An answer that is mostly new may restate a formula or a function at length.
MAX_REPEATED = 0.2


class LoopFinder:
    """Its verdict depends on the tokens alone, not on the pieces in which they arrive."""

    def __init__(self) -> None:
        # How many tokens came before the loop, and how many it took to be sure of it.
        self.start: int | None = None
        self.read = 0
        self._grams: set[tuple[int, ...]] = set()
        self._evidence = 0.0
        self._last_doubtless = 0

    def update(self, tokens: Sequence[int]) -> None:
        """`tokens` is the whole text so far."""
        while self.start is None and self.read < len(tokens):
            self.read += 1
            gram = tuple(tokens[max(self.read - GRAM, 0) : self.read])
            self._evidence = max(self._evidence + (1 if gram in self._grams else -FORGIVEN), 0)
            self._grams.add(gram)
            if self._evidence == 0:
                self._last_doubtless = self.read
            repeated = 1 - len(self._grams) / self.read
            if self._evidence >= ENOUGH_EVIDENCE and repeated > MAX_REPEATED:
                self.start = self._last_doubtless
