"""Every prompt of a corpus, in one order, dealt into shards."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from specformer_jax.datasets.reader import OnBad
from specformer_jax.datasets.sources import mix_sources
from specformer_jax.distill.config import SELF, DataSettings
from specformer_jax.distill.exchanges import exchanges_of
from specformer_jax.distill.prompt_seeds import PromptSeed, SelfSource
from specformer_jax.tokenizer.prompt import Prompt

# Of a small source, no more than one prompt in so many is set aside for validation.
PROMPTS_PER_VALIDATION_PROMPT = 5


@dataclass(frozen=True)
class ShardPrompts:
    """By their place among all prompts."""

    prompts: dict[int, Prompt]

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(map(_content, self.prompts.values()))).hexdigest()[:32]


def deal_prompts(data: DataSettings, seed: int, on_bad: OnBad | None) -> Iterator[ShardPrompts]:
    """The validation prompts, which may be none, and then the prompts of each training shard."""
    sources = [
        SelfSource(**source.model_dump(), seed=seed) if source.path == SELF else source
        for source in data.prompt_sources
    ]
    stream = enumerate(_without_repeats(mix_sources(sources, seed=seed, on_bad=on_bad)))
    ahead = list(itertools.islice(stream, PROMPTS_PER_VALIDATION_PROMPT * data.validation_prompts))
    set_aside = len(ahead) // PROMPTS_PER_VALIDATION_PROMPT
    yield ShardPrompts(dict(ahead[:set_aside]))
    rest = itertools.chain(ahead[set_aside:], stream)
    while prompts := dict(itertools.islice(rest, data.shard_prompts)):
        yield ShardPrompts(prompts)


def _without_repeats(prompts: Iterable[Prompt]) -> Iterator[Prompt]:
    """One prompt seed may lead to many prompts, so those are compared once they are written."""
    seen: set[bytes] = set()
    for prompt in prompts:
        if (content := _all_content(prompt)) not in seen or isinstance(prompt, PromptSeed):
            seen.add(content)
            yield prompt


def _all_content(prompt: Prompt) -> bytes:
    kept = [
        (turn.content, turn.details.get("tool_calls"))
        for exchange in exchanges_of(prompt)
        for turn in exchange.turns
        if turn.role in ("assistant", "tool")
    ]
    rest = repr((kept, prompt.options, prompt.raw)).encode()
    return hashlib.blake2b(_content(prompt) + rest, digest_size=16).digest()


def _content(prompt: Prompt) -> bytes:
    """Shards store a digest of this, so it must not change."""
    parts = [prompt.input_ids, [(turn.role, turn.content) for turn in prompt.script]]
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).digest()
