"""What greedy decoding would measure, worked out from teacher-forced drafts."""

import numpy as np
from jaxtyping import Bool, Int

from specformer_jax.distill.corpus import Sequences
from specformer_jax.drafters.layers.matching import LONGEST_MATCH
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


def replay_lookup(sequences: Sequences, k: int) -> Stats:
    """The counts of the drafter that needs no training, which a head has to beat."""
    stats = Stats()
    for tokens, is_answer in sequences:
        replay(tokens[None], is_answer[None], _lookup_drafts(tokens, k)[None], stats)
    return stats


def _lookup_drafts(tokens: Int[np.ndarray, " time"], k: int) -> Int[np.ndarray, "time k"]:
    """From anchor `t`, draft `j` copies from the first `t + 2` tokens, after `j` right drafts."""
    time = len(tokens)
    drafts, matches = np.full((time, k), -1), np.zeros(time + 1, int)
    for last, token in enumerate(tokens):
        matches[1:] = np.where(tokens == token, np.minimum(matches[:-1] + 1, LONGEST_MATCH), 0)
        # The longest match up to each position, and the latest among equals.
        source = np.maximum.accumulate(matches[1:] * time + np.arange(time)) % time
        steps = np.arange(min(k, last))
        drafts[last - 1 - steps, steps] = tokens[source[last - 1 - steps] + 1]
    return drafts
