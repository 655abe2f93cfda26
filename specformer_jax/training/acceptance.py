"""What greedy decoding would measure, worked out from teacher-forced drafts."""

import numpy as np
from jaxtyping import Bool, Int

from specformer_jax.engine.stats import Stats


def replay(
    tokens: Int[np.ndarray, "packs time"],
    is_answer: Bool[np.ndarray, "packs time"],
    drafts: Int[np.ndarray, "packs time k"],
    stats: Stats,
) -> None:
    """Steps through each answer as the engine would, and adds the counts to `stats`."""
    k = drafts.shape[-1]
    for text, written, guesses in zip(tokens.tolist(), is_answer, drafts.tolist(), strict=True):
        edges = np.flatnonzero(np.diff(written, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2).tolist():
            length = start + 1  # The prompt's pass gives the first token.
            while length < end:
                most, accepted = min(k, end - length - 1), 0
                while accepted < most and guesses[length - 2][accepted] == text[length + accepted]:
                    accepted += 1
                length += accepted + 1
                stats.count_step(k, accepted)
