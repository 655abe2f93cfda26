"""What the scripts in this folder share."""

import argparse
import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace

from specformer_jax.bench.prompts import BUILT_IN, find_sets, mix, read_sets
from specformer_jax.bench.runs import Answer, Run
from specformer_jax.data.tokenizer import Tokenizer
from specformer_jax.drafters.methods.draft_model import DraftModelSource
from specformer_jax.engine import loading
from specformer_jax.engine.config import DraftLength, EngineConfig
from specformer_jax.engine.engine import Engine
from specformer_jax.engine.sequence import Request
from specformer_jax.engine.stats import Stats
from specformer_jax.models.loader import TargetModel
from specformer_jax.ops.machine import thread_count
from specformer_jax.sampling.params import Sampling


def make_parser(description: str | None, rounds: int | None = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=loading.DEFAULT_MODEL)
    parser.add_argument("--head", help="by default as in decode")
    parser.add_argument("--draft-model")
    parser.add_argument("--input", nargs="+", default=[BUILT_IN], help="prompt files or folders")
    if rounds:
        parser.add_argument("--rounds", type=int, default=rounds)
    return parser


class Setup:
    """The model, head and prompts that the options name."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.model = TargetModel.open(options.model)
        self.tokenizer = Tokenizer.load(self.model.folder)
        if options.draft_model:
            self.drafter = DraftModelSource.open(options.draft_model, self.model, self.tokenizer)
        elif options.head:
            self.drafter = loading.open_head(options.head)
        else:
            self.drafter = loading.default_drafter(self.model, self.tokenizer, "auto")
        self.sets = read_sets(find_sets(options.input), limit=1000)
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
        return Engine(model, tokenizer, EngineConfig(self.drafter, k, batch_size=batch_size))


def as_requests(prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Request]:
    return [Request(i, i, ids, replace(sampling, seed=i)) for i, ids in enumerate(prompts)]


def time_full_batch(engine: Engine, requests: Sequence[Request]) -> Run:
    """Times only the steps in which every row runs, so cached prompts may as well be reused."""
    sequences = [engine.add_request(request) for request in requests]
    while not all(sequence.tokens for sequence in sequences):
        engine.step()
    engine.reset_stats()
    while engine.running == len(sequences):
        engine.step()
    engine.abort_all()
    if not engine.stats.steps:
        raise SystemExit("An answer ended before the batch was full. Ask for more tokens.")
    return untimed_answers(engine.stats, [sequence.tokens for sequence in sequences])


def untimed_answers(stats: Stats, answers: Sequence[list[int]]) -> Run:
    """A run of which only the totals are known."""
    seconds = stats.prompt_seconds + stats.decode_seconds
    return Run(stats, [Answer(tokens, 0, 0.0, 0.0) for tokens in answers], seconds)
