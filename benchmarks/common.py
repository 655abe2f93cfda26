"""What the scripts in this folder share."""

import argparse
import copy
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from specformer_jax.bench.prompts import BUILT_IN, find_sets, mix
from specformer_jax.bench.runs import Answer, Run
from specformer_jax.datasets.reader import read_prompts
from specformer_jax.distill.corpus import Sequences
from specformer_jax.engine.config import DraftLength, EngineConfig
from specformer_jax.engine.engine import Engine
from specformer_jax.engine.speculation.memory import Sharing
from specformer_jax.engine.stats import Stats
from specformer_jax.models.loader import TargetModel
from specformer_jax.platform.machine import thread_count
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.prompt import Prompt
from specformer_jax.tokenizer.tokenizer import Tokenizer


def make_parser(description: str | None, rounds: int | None = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="by default as in decode")
    parser.add_argument("--head", help="by default as in decode")
    parser.add_argument("--draft-model")
    parser.add_argument("--input", nargs="+", default=[BUILT_IN], help="prompt files or folders")
    if rounds:
        parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def parse_k(text: str) -> DraftLength:
    return "auto" if text == "auto" else int(text)


def read_sets(sources: Iterable[str], limit: int) -> dict[str, list[Prompt]]:
    files = find_sets(sources).items()
    return {name: list(itertools.islice(read_prompts(file), limit)) for name, file in files}


class Setup:
    """The model, drafter and prompts that the options name, loaded as `decode` loads them."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.sets = read_sets(options.input, limit=1000)
        engine = Engine.load(options.model, options.head, draft_model=options.draft_model)
        self.model, self.tokenizer = engine.model, engine.tokenizer
        self.drafter = engine.config.drafter
        self.description = (
            f"{self.model.name} on {self.model.describe_devices()}, {thread_count()} threads, "
            f"drafter: {self.drafter.settings.kind if self.drafter else None}."
        )
        print(self.description, flush=True)

    def endless(self) -> tuple[TargetModel, Tokenizer]:
        """Without end tokens, so that every answer runs to its cap."""
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.end_tokens = ()
        return self.model.ending_at(()), tokenizer

    def prompts(self, count: int) -> list[list[int]]:
        """From each file in turn, and from the start again if there are too few."""
        prompts = itertools.islice(itertools.cycle(mix(self.sets.values())), count)
        return [self.tokenizer.encode_prompt(prompt) for prompt in prompts]

    def engine(self, k: DraftLength, batch_size: int = 1, endless: bool = False) -> Engine:
        model, tokenizer = self.endless() if endless else (self.model, self.tokenizer)
        config = EngineConfig(self.drafter, k, batch_size=batch_size)
        return forgetful(Engine(model, tokenizer, config))


def forgetful(engine: Engine) -> Engine:
    """It starts each prompt with nothing remembered, or a second round would copy the first."""
    engine.core.sharing = Sharing.NONE
    return engine


def as_requests(prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Request]:
    return [Request(i, i, ids, replace(sampling, seed=i)) for i, ids in enumerate(prompts)]


def as_sequences(answers: Iterable[tuple[Sequence[int], Sequence[int]]]) -> Sequences:
    """From pairs of a prompt and its answer."""
    return Sequences.of(([*p, *a], [False] * len(p) + [True] * len(a)) for p, a in answers)


def time_full_batch(engine: Engine, requests: Sequence[Request]) -> Run:
    """Times only the steps in which every row runs, so cached prompts may as well be reused."""
    sequences = [engine.core.add_request(request) for request in requests]
    while not all(sequence.tokens for sequence in sequences):
        engine.core.step()
    engine.core.reset_stats()
    while len(engine.core.scheduler.running) == len(sequences):
        engine.core.step()
    engine.core.abort_all()
    if not engine.stats.steps:
        raise SystemExit("An answer ended before the batch was full. Ask for more tokens.")
    return untimed_answers(engine.stats, [sequence.tokens for sequence in sequences])


def untimed_answers(stats: Stats, answers: Sequence[list[int]]) -> Run:
    """A run of which only the totals are known."""
    seconds = stats.prompt_seconds + stats.decode_seconds
    return Run(stats, [Answer(tokens, 0, 0.0, 0.0) for tokens in answers], seconds)
