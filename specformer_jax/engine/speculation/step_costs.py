"""What a step costs on this machine, learnt from the steps that really run.

A step's time is taken to be a sum of parts, each in proportion to something that it does. A Kalman
filter estimates the rates. Real steps have real contexts and real routing, which no profiling has.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from specformer_jax.engine.speculation.budget import StepShape

# A pass's time is linear in its tokens between these borders.
TOKENS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, np.inf])
# A drafter's time is linear in its program's rows between these.
ROWS = np.array([1, 4, 16, 64, 256, 1024])
# Relative errors: of one call's time, and from call to call, of the machine's speed and of a rate.
NOISE, DRIFT, DRIFT_OF_A_RATE = 0.08, 0.03, 0.003
# An estimate that is so many times too high is given up.
ABSURD = 50
# The prior takes reading the weights to cost as much as so many tokens, and to hide part of theirs.
IDLE_TOKENS = 8
# It takes the rates of a pass's tokens to be alike over about so many borders.
SMOOTHNESS = 4

_WIDTHS, _ROW_NUMBERS = np.diff(TOKENS), np.arange(len(ROWS))

Numbers = Float[np.ndarray, "*steps"] | float


class Work(NamedTuple):
    """What a step does, on the fullest part of the data axis."""

    shape: StepShape
    running: Numbers
    # The sequences' mean length.
    context: float
    has_masks: bool
    drafts: Numbers = 0
    # How often the drafter drafts.
    turns: Numbers = 0
    # The steps that share its call.
    steps: float = np.inf


class Estimate(NamedTuple):
    rates: Float[np.ndarray, " parts"]
    covariance: Float[np.ndarray, "parts parts"]

    def given(self, parts: Float[np.ndarray, " parts"], seconds: float, error: float) -> "Estimate":
        """After seeing that these parts take so long."""
        spread = self.covariance @ parts
        gain = spread / (parts @ spread + error**2)
        rates = self.rates + gain * (seconds - parts @ self.rates)
        return Estimate(rates, self.covariance - np.outer(gain, spread))

    def aged(self, error: float) -> "Estimate":
        """After each rate may have changed by this share."""
        return Estimate(self.rates, self.covariance + np.diag((error * self.rates) ** 2))


class StepCosts:
    """Until it has seen a step, it knows the shape of its prior but not the scale."""

    def __init__(self, spares_padding: bool) -> None:
        self._spares_padding = spares_padding
        self.estimate: Estimate | None = None

    def seconds(self, work: Work) -> Float[np.ndarray, "*steps"]:
        return self._parts(work) @ (self.estimate or _UNSCALED).rates.clip(min=0)

    def standard_error(self, work: Work, other: Work) -> float:
        """Of the difference between two times."""
        difference = self._parts(work) - self._parts(other)
        covariance = (self.estimate or _UNSCALED).covariance
        return math.sqrt(max(difference @ covariance @ difference, 0))

    def observe(self, work: Work, seconds: float) -> bool:
        """`seconds` is the mean over the steps of one call. True: the estimate starts anew."""
        parts = np.atleast_2d(self._parts(work)).mean(axis=0)
        # A first call that was paused, as by Ctrl-Z, leaves a scale that nothing could correct.
        known = self.estimate
        if known and not 0 < parts @ known.rates < ABSURD * seconds:
            known = None
        rates, covariance = known or _prior(seconds, float(np.mean(self._tokens(work))))
        # A busier machine slows all parts alike, and so makes no draft cheaper.
        covariance = covariance + np.outer(DRIFT * rates, DRIFT * rates)
        estimate = Estimate(rates, covariance).aged(DRIFT_OF_A_RATE)
        # A call that took far longer than expected was probably disturbed, and counts for little.
        error = max(NOISE * seconds, (seconds - parts @ rates) / 2)
        self.estimate = estimate.given(parts, seconds, error)
        return known is None

    def _tokens(self, work: Work) -> Float[np.ndarray, "*steps"]:
        tokens = np.add(work.running, work.drafts)
        return tokens if self._spares_padding else np.full_like(tokens, work.shape.tokens)

    def _parts(self, work: Work) -> Float[np.ndarray, "*steps parts"]:
        """In the order of `_prior`."""
        arrays = np.broadcast_arrays(self._tokens(work), work.running, work.turns)
        tokens, running, turns = (x[..., None] for x in arrays)
        one, context = np.ones_like(tokens), work.context / 1000
        rows = (1 - abs(np.interp(work.shape.rows, ROWS, _ROW_NUMBERS) - _ROW_NUMBERS)).clip(min=0)
        parts = [
            (tokens - TOKENS[:-1]).clip(0, _WIDTHS),
            one,
            one / work.steps,
            one * work.shape.tokens,
            running * context,
            (tokens - running) * context,
            tokens * work.has_masks,
            (turns > 0) * rows,
            turns * rows,
        ]
        return np.concatenate(parts, axis=-1)


def _prior(seconds: float, tokens: float) -> Estimate:
    """A vague one, from the time of one step with so many tokens."""
    shares, borders = (TOKENS[:-1] / IDLE_TOKENS).clip(max=1), np.arange(len(TOKENS) - 1)
    token = seconds / (IDLE_TOKENS + 1 + shares @ (tokens - TOKENS[:-1]).clip(0, _WIDTHS))
    passes = token * (IDLE_TOKENS + ROWS)
    means_and_errors = [
        *[(token * share, 1.5 * token) for share in shares],
        (token * (IDLE_TOKENS + 1), seconds),  # Reading the weights.
        # A call. A probe is a whole call for one step, and must not make its program seem dear.
        (0.05 * seconds, 0.15 * seconds),
        (0, 0.03 * token),  # A place in the flat batch, used or not.
        (0.3 * token, token),  # Reading 1,000 positions of a sequence's cache.
        (0, 0.2 * token),  # A draft's attention to them.
        (0, token),  # A mask.
        *[(0.03 * each, 0.1 * each) for each in passes],  # Starting the drafter.
        *[(0.03 * each, 0.1 * each) for each in passes],  # One of its turns.
    ]
    means, errors = np.array(means_and_errors).T
    correlation = np.eye(len(means))
    correlation[np.ix_(borders, borders)] = np.exp(-abs(borders - borders[:, None]) / SMOOTHNESS)
    # That step may have been disturbed, so the scale of all is in doubt too.
    return Estimate(means, correlation * np.outer(errors, errors) + np.outer(means, means))


_UNSCALED = _prior(1.0, 1)
