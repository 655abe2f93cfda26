"""Prefix caching: a slot keeps its tokens when its row ends, and a later prompt may reuse them."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from specformer_jax.engine.cache_size import CacheSize

# Copying a slot costs about as much as reading one prompt token for each so many of its positions.
POSITIONS_COPIED_PER_TOKEN = 48


class PrefixCache:
    """The host's record of the tokens in each slot."""

    def __init__(self, size: CacheSize, is_recurrent: bool) -> None:
        self._is_recurrent = is_recurrent
        self.tokens = np.zeros((size.rows, size.capacity), np.int32)
        # How many of them the models have read. The one after those is known too.
        self.cached = np.zeros(size.rows, np.int32)
        # A prefix of up to so many tokens is cheaper to read again than to copy.
        self.not_worth_copying = size.capacity // POSITIONS_COPIED_PER_TOKEN

    def shared(self, prompt: Sequence[int], slots: range) -> dict[int, int]:
        """How many positions each slot could give the prompt, once it has read its own tokens."""
        same = self.tokens[slots.start : slots.stop, : len(prompt)] == np.asarray(prompt)
        common: Int[np.ndarray, " slots"] = np.where(same.all(1), len(prompt), same.argmin(1))
        # A drafter's entry depends on the next token too, so that must be common as well.
        counts = np.maximum(common - 1, 0)
        if self._is_recurrent:  # Its state serves only a prompt that goes on from all it has read.
            cached = self.cached[slots.start : slots.stop]
            counts = np.where(counts >= cached, cached, 0)
        return dict(zip(slots, counts.tolist(), strict=True))

    def slot_of(self, tokens: Sequence[int]) -> int:
        """One that has read all of them but the last."""
        holds = (self.tokens[:, : len(tokens)] == np.asarray(tokens)).all(axis=1)
        return int(np.flatnonzero(holds & (self.cached >= len(tokens) - 1))[0])

    def place(
        self, prompt: Sequence[int], shared: dict[int, int], free: list[int]
    ) -> tuple[int, int]:
        """Gives the prompt a free slot. Returns that slot, and the one whose prefix it takes."""
        reusable = {slot: min(count, int(self.cached[slot])) for slot, count in shared.items()}
        slot, donor = max(free, key=reusable.__getitem__), max(reusable, key=reusable.__getitem__)
        if reusable[donor] - reusable[slot] <= self.not_worth_copying:
            donor = slot
        self.tokens[slot, : len(prompt)] = prompt
        self.cached[slot] = reusable[donor]
        return slot, donor

    def append(self, slot: int, tokens: Sequence[int]) -> None:
        """Records a step's tokens, even those past a stop string: the device has read them."""
        start = self.cached[slot] + 1
        self.tokens[slot, start : start + len(tokens)] = tokens
        self.cached[slot] += len(tokens)

    def forget(self, slot: int) -> None:
        self.tokens[slot], self.cached[slot] = 0, 0

    def reset(self) -> None:
        self.cached[:] = 0
