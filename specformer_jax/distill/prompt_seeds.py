"""Prompts that the model writes itself, by going on from forced prompt seeds in the user's turn.

The idea is Magpie's (Xu et al. 2024). Left to start as it likes, a small model writes the same
few prompts, so the seeds come from a grammar, `prompt_seeds.yaml`.
"""

import functools
import itertools
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from specformer_jax.datasets.reader import OnBad
from specformer_jax.datasets.sources import Source
from specformer_jax.distill.prompt_generators import PromptGenerator
from specformer_jax.distill.turns import Answerer
from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.prompt import Message, Prompt

_SAMPLING = Sampling(temperature=0.9, min_p=0.05, repetition_penalty=1.05)
_PLACEHOLDER = re.compile(r"<([a-z_]+)>")
_WHOLE_SENTENCES = re.compile(r".*[.?!][\"']?(?=\s|$)", re.DOTALL)
# How often a passage that ends too soon is given a new paragraph.
_MAX_PARAGRAPHS = 6


@dataclass(frozen=True)
class PromptSeed(Prompt):
    """The `text` to go on from. `prompt_seeds.yaml` explains the other fields."""

    least_tokens: int = 0
    most_tokens: int = 0
    until: str = ""
    endings: tuple[str, ...] = ("",)
    bridges: tuple[str, ...] = ()


class SelfSource(Source):
    seed: int = 0

    def read(self, on_bad: OnBad | None = None) -> Iterator[Prompt]:
        generator = random.Random(f"openings {self.seed}")
        numbers = itertools.islice(itertools.count(1), self.limit)
        return (_draw(generator, f"Self-written prompt {number}") for number in numbers)


def write_prompts(
    prompt_seed: PromptSeed, answerer: Answerer, number: int
) -> PromptGenerator[list[Prompt]]:
    """The finished prompts, one for each ending. Those that do not fit the length are left out."""
    tokenizer, start = answerer.tokenizer, prompt_seed.text or ""
    context = _user_turn_so_far(start, answerer)
    room = min(prompt_seed.most_tokens, (answerer.longest - len(context)) * 3 // 5)
    written: list[int] = []
    has_ended = False
    for bridge in ("", *prompt_seed.bridges):
        written += tokenizer.encode(bridge, add_special_tokens=False)
        if len(written) >= room:
            break
        # The answer's seed is the prompt's number, and this one must not be the same.
        sampling = replace(
            _SAMPLING,
            max_new_tokens=room - len(written),
            seed=~(answerer.sampling.seed or 0) - 2 * number,
        )
        written += yield answerer.engine.request([*context, *written], sampling, False, number)
        if has_ended := written[-1] in answerer.engine.model.config.end_tokens:
            written.pop()
        if not has_ended or len(written) >= min(prompt_seed.least_tokens, room // 2):
            break
    # Decoded after its context, which keeps a leading space.
    rest = tokenizer.decode([*context, *written])[len(tokenizer.decode(context)) :]
    text = start + _trim(rest, prompt_seed.until, has_ended)
    prompts = [
        Prompt(prompt_seed.origin, text=text + ending, follow_ups=prompt_seed.follow_ups)
        for ending in prompt_seed.endings
    ]
    return [p for p in prompts if len(tokenizer.encode_prompt(p, answerer.raw)) < answerer.longest]


def _user_turn_so_far(text: str, answerer: Answerer) -> list[int]:
    tokenizer = answerer.tokenizer
    if not answerer.is_chat:
        return tokenizer.encode(text)
    before, _, _ = tokenizer.render([Message("user", text)]).rpartition(text)
    return tokenizer.encode(before + text, add_special_tokens=False)


def _trim(text: str, until: str, has_ended: bool) -> str:
    if until and until in text:
        return text.partition(until)[0].rstrip()
    sentences = _WHOLE_SENTENCES.match(text)
    return (text if has_ended or not sentences else sentences[0]).rstrip()


@functools.cache
def _grammar() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))


def _draw(generator: random.Random, origin: str) -> PromptSeed:
    kinds = list(_grammar()["kinds"].values())
    [kind] = generator.choices(kinds, [kind["weight"] for kind in kinds])

    def expand(text: str) -> str:
        return _PLACEHOLDER.sub(lambda name: expand(generator.choice(_choices(name[1]))), text)

    follows = generator.random() < kind.get("follow_up_share", 0)
    return PromptSeed(
        origin,
        text=expand(kind["opening"]),
        follow_ups=(expand(kind["follow_up"]),) if follows else (),
        least_tokens=kind.get("least_tokens", 0),
        most_tokens=generator.randint(*kind["most_tokens"]),
        until=kind.get("until", ""),
        endings=tuple(map(expand, kind.get("endings", [""]))),
        bridges=tuple(expand(kind["bridge"]) for _ in range(_MAX_PARAGRAPHS) if "bridge" in kind),
    )


@functools.cache
def _choices(name: str) -> list[str]:
    entry = _grammar()["words"][name]
    return entry if isinstance(entry, list) else [word.strip() for word in entry.split("|")]
