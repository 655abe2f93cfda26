"""What a caller may ask of one answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from specformer_jax.errors import SpecformerError


@dataclass(frozen=True)
class Sampling:
    """Greedy by default. The filters mean what they do in transformers, in the same order.

    In a batch, prompt `i` gets the seed `seed + i`. An answer's text ends before a `stop` string.
    """

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    stop: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        rules = [
            ("max_new_tokens", Integral, 1, math.inf, "a whole number of at least 1"),
            ("temperature", Real, 0, 1e6, "from 0 (greedy) to a million"),
            ("top_k", Integral, 0, math.inf, "a whole number, or 0 for no limit"),
            ("top_p", Real, 0, 1, "from 0 to 1"),
            ("min_p", Real, 0, 1, "from 0 to 1"),
            ("repetition_penalty", Real, 1e-6, 1e6, "above 0 and up to a million; 1 is none"),
            ("seed", Integral, -math.inf, math.inf, "a whole number"),
        ]
        for name, kind, lowest, highest, wanted in rules:
            value = getattr(self, name)
            is_number = isinstance(value, kind) and not isinstance(value, bool)
            if not is_number or not lowest <= value <= highest:
                raise SpecformerError(f"{name} is {value!r}. It must be {wanted}.")
        stops = tuple(self.stop) if isinstance(self.stop, list | tuple) else (self.stop,)
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise SpecformerError(f"stop is {self.stop!r}. Give strings that are not empty.")
        object.__setattr__(self, "stop", stops)
