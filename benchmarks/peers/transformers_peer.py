"""Greedy decoding with transformers' `generate`, in float32."""

import functools
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from benchmarks.common import untimed_answers
from specformer_jax.bench.runs import Run
from specformer_jax.engine.stats import Stats
from specformer_jax.platform.machine import thread_count
from specformer_jax.protocol.request import Request


class _Clock(transformers.generation.BaseStreamer):
    """Notes when each block of tokens arrives. The first block is the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.sizes: list[int] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.sizes.append(value.numel())

    def end(self) -> None:
        pass


@functools.cache
def _load(folder: Path) -> transformers.PreTrainedModel:
    torch.set_num_threads(thread_count())
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def decode_one(folder: Path, requests: Sequence[Request], k: int = 0) -> Run:
    """With up to `k` drafts a step from its prompt lookup."""
    (request,), clock = requests, _Clock()
    prompt = torch.tensor([request.prompt])
    text = _load(folder).generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=request.sampling.max_new_tokens,
        prompt_lookup_num_tokens=k or None,
        streamer=clock,
    )
    stats = Stats(
        tokens=sum(clock.sizes[2:]),
        steps=len(clock.sizes[2:]),
        prompt_tokens=len(request.prompt),
        prompt_seconds=clock.times[1] - clock.times[0],
        decode_seconds=clock.times[-1] - clock.times[1],
    )
    return untimed_answers(stats, [text[0, len(request.prompt) : request.limit].tolist()])
