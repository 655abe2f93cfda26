"""The choice of `k`: the depth with the most tokens a second, by measured costs and acceptance."""

import contextlib
import json
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import read_json, write_atomically

DEPTHS = (0, 1, 2, 4, 8)
SAMPLES_KEPT, SAMPLES_NEEDED = 5, 3
# A neighbouring depth gets a step now and then, or a stale figure could never be corrected. The
# worse it looks the rarer that is, within limits, so that probes waste about this share of time.
PROBE_WASTE, STEPS_BETWEEN_PROBES = 0.007, (24, 144)
# A single step starts cold and is noisy, which would decide close calls. Those get a longer probe.
CLOSE_CALL_WASTE, CLOSE_CALL_STEPS = 0.15, 4
# In steps. Acceptance is estimated from about this much recent history.
MEMORY = 200
PRIOR_ACCEPTANCE, PRIOR_WEIGHT = 0.5, 3.0


def auto_depths(deepest: int) -> tuple[int, ...]:
    deepest = min(deepest, DEPTHS[-1])
    return (*(k for k in DEPTHS if k < deepest), deepest)


class DepthChooser:
    """With a single depth it only ever answers that. `record` remembers costs between runs."""

    def __init__(self, depths: Sequence[int], record: Path | None = None) -> None:
        self.depths = tuple(depths)
        self._record = record
        self._costs: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES_KEPT))
        # For each position: how often all before it were right, and how often it was too.
        self._reached, self._accepted = np.zeros((2, max(depths)))
        self._since_probe = self._probes = 0
        # The latest burst's rows and depth, and its seconds for each unit of cost.
        self._latest, self._pace = (0, 0), 1.0
        if record is not None:
            with contextlib.suppress(SpecformerError, TypeError, ValueError):
                for key, samples in read_json(record).items():
                    self._costs[key].extend(filter(lambda x: x > 0, map(float, samples)))

    def choose(self, rows: int, steps: int) -> tuple[int, int]:
        """The depth of the next burst of so many running rows, and its length: at most `steps`."""
        if len(self.depths) == 1:
            return self.depths[0], steps
        tokens = self._expected_tokens()
        samples = self._contenders(rows, tokens)
        least_known = min(samples, key=lambda k: len(samples[k]))
        if len(samples[least_known]) < SAMPLES_NEEDED:
            # A new count of rows first takes the cheapest step, to compare the others with.
            return least_known if rows == self._latest[0] else self.depths[0], 1
        cost = {k: statistics.median(samples[k]) for k in samples}
        best = max(cost, key=lambda k: tokens[k] / cost[k])
        place = self.depths.index(best)
        neighbours = [k for i, k in enumerate(cost) if abs(i - place) == 1]
        probe = neighbours[self._probes % len(neighbours)]
        waste = cost[probe] / cost[best] - tokens[probe] / tokens[best]
        length = min(CLOSE_CALL_STEPS, steps) if waste < CLOSE_CALL_WASTE else 1
        if self._since_probe < np.clip(length * waste / PROBE_WASTE, *STEPS_BETWEEN_PROBES):
            return best, steps
        self._since_probe, self._probes = 0, self._probes + 1
        return probe, length

    def learn(self, rows: int, k: int, steps: int, seconds: float, accepted: Counter[int]) -> None:
        """`accepted[n]` counts the row steps of this burst that kept `n` drafts."""
        self._learn_cost(rows, k, seconds / steps)
        self._since_probe += steps
        fade = (1 - 1 / MEMORY) ** steps
        self._reached *= fade
        self._accepted *= fade
        for count, times in accepted.items():
            self._reached[: min(count + 1, k)] += times
            self._accepted[:count] += times

    def save(self) -> None:
        if self._record is not None:
            costs = {key: list(samples) for key, samples in self._costs.items()}
            with contextlib.suppress(SpecformerError):  # They can be measured again.
                write_atomically(self._record, json.dumps(costs).encode())

    def _samples(self, rows: int, k: int) -> deque[float]:
        """Counts of rows share their samples, up to the next power of two."""
        return self._costs[f"{1 << (rows - 1).bit_length()}x{k}"]

    def _contenders(self, rows: int, tokens: Sequence[float]) -> dict[int, deque[float]]:
        """The depths worth timing, with their samples. A deeper step never costs less."""
        contenders, best_speed = {}, 0.0
        for k in self.depths:
            contenders[k] = samples = self._samples(rows, k)
            if not samples:
                break
            cost = statistics.median(samples)
            best_speed = max(best_speed, tokens[k] / cost)
            if tokens[-1] / cost < best_speed:
                break
        return contenders

    def _learn_cost(self, rows: int, k: int, seconds: float) -> None:
        """Depths are compared only across a switch, so longer rows or a busy machine move none."""
        samples = self._samples(rows, k)
        is_news = k != self._latest[1] or len(samples) < SAMPLES_NEEDED
        if not samples or (rows == self._latest[0] and is_news):
            samples.append(seconds / self._pace)
        self._latest, self._pace = (rows, k), seconds / statistics.median(samples)

    def _expected_tokens(self) -> list[float]:
        """Tokens a step at each depth. An untried position is taken to be like the one before."""
        tokens, survival, rate = [1.0], 1.0, PRIOR_ACCEPTANCE
        for reached, accepted in zip(self._reached, self._accepted, strict=True):
            rate = (accepted + PRIOR_WEIGHT * rate) / (reached + PRIOR_WEIGHT)
            survival *= rate
            tokens.append(tokens[-1] + survival)
        return tokens
