"""What recent drafts say of the next ones: how sure they are, and what that is worth."""

import numpy as np
from jaxtyping import Float

from specformer_jax.engine.speculation.budget import BIN_CENTRES, bin_weights
from specformer_jax.engine.state import NO_TOKEN, StepOutput

CHAINS_KEPT, PRIOR_CHAINS = 256, 16
# In drafts whose fate is known: how many the calibration remembers, and what its prior weighs.
MEMORY, PRIOR_WEIGHT = 500, 2
# So many recent chains are a fair sample of the text. They go stale over so many plain steps.
ENOUGH_CHAINS, STALE_STEPS = 128, 2000


class AcceptanceEstimator:
    """It starts by taking confidences at their word, and by expecting all sorts."""

    def __init__(self, k: int) -> None:
        self._chains = np.linspace(0.25, 0.95, PRIOR_CHAINS)[:, None].repeat(k, axis=1)
        # Near each bin: the drafts that were right, and how many the confidences foretold.
        self._right, self._foretold = np.zeros((2, len(BIN_CENTRES)))
        self._recent_chains = 0.0

    @property
    def calibration(self) -> Float[np.ndarray, " bins"]:
        correction = (self._right + PRIOR_WEIGHT) / (self._foretold + PRIOR_WEIGHT)
        return (BIN_CENTRES * correction).clip(0, 1)

    @property
    def sampling_error(self) -> float:
        """The relative error of `gains` while it has seen too few chains, and then 0."""
        seen = self._recent_chains
        return (PRIOR_CHAINS + seen) ** -0.5 if seen < ENOUGH_CHAINS else 0.0

    def age(self, plain_steps: int) -> None:
        self._recent_chains *= (1 - 1 / STALE_STEPS) ** plain_steps

    def learn(self, output: StepOutput) -> None:
        live = output.tokens[..., 0] != NO_TOKEN
        tokens, proposal = output.tokens[live][:, :-1], output.proposal
        drafts, confidence = proposal.drafts[live], proposal.confidence[live]
        # The target's last token also judges the first draft that it did not read.
        judged = (tokens != NO_TOKEN) & (drafts != NO_TOKEN)
        weights, fade = bin_weights(confidence[judged]), (1 - 1 / MEMORY) ** judged.sum()
        self._right = self._right * fade + (drafts == tokens)[judged] @ weights
        self._foretold = self._foretold * fade + confidence[judged] @ weights
        # A chain that stopped early is taken to go on as it began.
        drafted = drafts != NO_TOKEN
        mean = confidence.sum(axis=1) / drafted.sum(axis=1).clip(min=1)
        chains = np.where(drafted, confidence, mean[:, None])
        self._chains = np.concatenate([self._chains, chains])[-CHAINS_KEPT:]
        self._recent_chains = min(self._recent_chains + len(chains), CHAINS_KEPT)

    def gains(self) -> list[tuple[Float[np.ndarray, " points"], Float[np.ndarray, " points"]]]:
        """For chains of 1, 2 ... drafts: drafts verified a row, and the tokens that they gain."""
        cumulative_acceptance = np.cumprod(bin_weights(self._chains) @ self.calibration, axis=1)
        curves, rows = [], len(self._chains)
        for length in range(1, cumulative_acceptance.shape[1] + 1):
            gained = np.sort(cumulative_acceptance[:, :length], axis=None)[::-1].cumsum() / rows
            curves.append((np.arange(1, len(gained) + 1) / rows, gained))
        return curves
