"""Decoding with drafts against plain decoding, and that against one pass over the whole text."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from specformer_jax.check.finding import Finding
from specformer_jax.check.workload import Workload
from specformer_jax.drafters.methods.draft_model import DraftModelSource
from specformer_jax.engine.compare import RELATIVE_ROUNDING, first_difference, greedy_margins
from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.engine import Engine
from specformer_jax.engine.stats import Stats
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.mesh import DATA
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.tokenizer import Tokenizer

# For each part of the data axis. There are more prompts, so that the batch is refilled.
BATCH_SIZE, PROMPT_LENGTHS = 4, (1, 37, 120, 9, 200, 64)
NEW_TOKENS, MAX_LENGTH = 32, 256
# The longest chain, and the draft budget.
DRAFTS = {"--k 3": (3, None), "--k 4 --draft-budget 1.5": (4, 1.5)}


def check_lossless(workload: Workload) -> Finding:
    model = workload.load(workload.shallow)
    requests = _requests(model.config, model.mesh.shape[DATA])
    drafter = DraftModelSource(replace(model, config=draft_model_of(model.config)))
    plain, _ = _decode(model, EngineConfig(k=0), requests)
    faults, details, ties = [], {}, 0
    if (position := first_wrong_token(model, requests[0], plain[0])) is not None:
        faults.append(f"Plain decoding: token {position} is not the model's likeliest.")
    for name, (k, budget) in DRAFTS.items():
        answers, stats = _decode(model, EngineConfig(drafter, k, budget), requests)
        rows = zip(requests, plain, answers, strict=True)
        differences = [d for row in rows if (d := first_difference(model, *row, same_model=True))]
        accepted, ties = stats.tokens - stats.steps, ties + len(differences)
        if wrong := sum(not difference.within_rounding for difference in differences):
            faults.append(f"{name}: {wrong} answers differ from plain decoding beyond rounding.")
        elif not 0 < accepted < stats.verified_drafts:
            faults.append(
                f"{name}: {accepted} of {stats.verified_drafts} drafts were accepted, where some "
                "should be and some not."
            )
        details[name] = {
            "verified_drafts": stats.verified_drafts,
            "accepted_drafts": accepted,
            "differences": [vars(difference) for difference in differences],
        }
    summary = f"{len(requests)} answers are the same with fixed and with shared drafts"
    return Finding.of(
        faults, f"{summary}, but for {ties} near-ties." if ties else f"{summary}.", **details
    )


def draft_model_of(model: ModelConfig) -> ModelConfig:
    """Less its last layer, a random model is right at times. A random head never is."""
    return replace(model, layers=model.layers[:-1])


def first_wrong_token(model: TargetModel, request: Request, answer: Sequence[int]) -> int | None:
    """Of a greedy answer, judged by a pass that has no cache."""
    rounding = RELATIVE_ROUNDING[jnp.dtype(model.compute.precision).name]
    margins = greedy_margins(model, request, answer, 0, rounding)
    return next((margin.position for margin in margins if not margin.within_rounding), None)


def _requests(model: ModelConfig, shards: int) -> list[Request]:
    """Greedy and sampled in turn."""
    rng, temperature = np.random.default_rng(0), 0.01 * model.width**0.5  # Half the logits' spread.
    samplings = Sampling(NEW_TOKENS), Sampling(NEW_TOKENS, temperature, top_k=50, top_p=0.95)
    rows = zip(PROMPT_LENGTHS * shards, itertools.cycle(samplings))
    return [
        Request(i, i, rng.integers(model.vocab_size, size=length).tolist(), replace(own, seed=i))
        for i, (length, own) in enumerate(rows)
    ]


def _decode(
    model: TargetModel, config: EngineConfig, requests: list[Request]
) -> tuple[list[list[int]], Stats]:
    config = replace(config, batch_size=BATCH_SIZE * model.mesh.shape[DATA], max_length=MAX_LENGTH)
    engine = Engine(model, Tokenizer.load(model.folder), config)
    return [completion.token_ids for completion in engine.complete(requests)], engine.stats
