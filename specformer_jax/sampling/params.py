"""What a caller may ask of one answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from specformer_jax.errors import SpecformerError

MAX_LOGPROBS = 20
MAX_BIASES = 300
MAX_SAMPLES = 2**14


@dataclass(frozen=True)
class Sampling:
    """Greedy by default. The filters mean what they do in transformers, in the same order.

    A prompt gets `n` answers. Of all those that share a `Sampling`, answer `i` gets the seed
    `seed + i`. Without a seed, each is a fresh draw. An answer's text ends before a `stop` string.

    As in OpenAI's API, the frequency and presence penalties count the answer's tokens alone.
    `logprobs` asks for each token's log probability and for so many of the likeliest tokens.
    `prompt_logprobs` asks the same for the prompt's tokens, which scores a text.
    With a `json_schema`, an answer that ends by itself is JSON that fits it.

    `logit_bias` maps token ids to what is added to their logits. Before `min_tokens`, neither an
    end token nor a stop string ends an answer, and with `ignore_eos` no end token ever does.
    A chat's thinking that is still open after `thinking_token_budget` tokens is closed.

    `prediction` is a text that much of the answer is expected to repeat, such as a file that it
    edits. It is only a source of drafts, and changes no token.
    """

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    min_tokens: int = 0
    ignore_eos: bool = False
    thinking_token_budget: int | None = None
    prediction: str | None = None
    n: int = 1
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        rules = [
            ("max_new_tokens", Integral, 1, math.inf, "a whole number of at least 1"),
            ("temperature", Real, 0, 1e6, "from 0 (greedy) to a million"),
            ("top_k", Integral, 0, math.inf, "a whole number, or 0 for no limit"),
            ("top_p", Real, 0, 1, "from 0 to 1"),
            ("min_p", Real, 0, 1, "from 0 to 1"),
            ("repetition_penalty", Real, 1e-6, 1e6, "from a millionth to a million; 1 is none"),
            ("frequency_penalty", Real, -2, 2, "from -2 to 2; 0 is none"),
            ("presence_penalty", Real, -2, 2, "from -2 to 2; 0 is none"),
            ("min_tokens", Integral, 0, math.inf, "a whole number; 0 is none"),
            ("n", Integral, 1, MAX_SAMPLES, f"a whole number from 1 to {MAX_SAMPLES:,}"),
        ]
        if self.seed is not None:
            rules.append(("seed", Integral, -math.inf, math.inf, "a whole number"))
        if self.thinking_token_budget is not None:
            rules.append(("thinking_token_budget", Integral, 0, math.inf, "a whole number from 0"))
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                wanted = f"a whole number from 0 to {MAX_LOGPROBS}"
                rules.append((name, Integral, 0, MAX_LOGPROBS, wanted))
        for name, kind, lowest, highest, wanted in rules:
            if not _is_between(value := getattr(self, name), kind, lowest, highest):
                raise SpecformerError(f"{name} is {value!r}. It must be {wanted}.")
        stops = tuple(self.stop) if isinstance(self.stop, list | tuple) else (self.stop,)
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise SpecformerError(f"stop is {self.stop!r}. Give strings that are not empty.")
        object.__setattr__(self, "stop", stops)
        if not isinstance(self.json_schema, Mapping | None):
            raise SpecformerError(
                f"json_schema is {self.json_schema!r:.60}. Give a JSON Schema as a dict, such as "
                "a pydantic model's model_json_schema()."
            )
        if not _is_logit_bias(self.logit_bias):
            raise SpecformerError(
                f"logit_bias is {self.logit_bias!r:.60}. Give a dict of up to {MAX_BIASES} token "
                "ids, each with a number from -100 to 100."
            )
        if not isinstance(self.ignore_eos, bool):
            raise SpecformerError(f"ignore_eos is {self.ignore_eos!r:.60}. Give True or False.")
        if not isinstance(self.prediction, str | None):
            raise SpecformerError(f"prediction is {self.prediction!r:.60}. Give a string.")


def _is_between(value: Any, kind: type, lowest: float, highest: float) -> bool:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    return is_number and lowest <= value <= highest


def _is_logit_bias(biases: object) -> bool:
    if not isinstance(biases, Mapping) or len(biases) > MAX_BIASES:
        return False
    return all(
        _is_between(token, Integral, 0, math.inf) and _is_between(bias, Real, -100, 100)
        for token, bias in biases.items()
    )
