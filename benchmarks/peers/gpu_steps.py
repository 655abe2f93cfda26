"""Our decode step against transformers' on one NVIDIA GPU, with random weights in bfloat16.

transformers is timed as it comes, and with a static cache under a CUDA graph, which removes its
Python overhead. It needs a CUDA build of torch.
"""

import argparse
import os
import time
from collections.abc import Callable

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too.

import torch
import transformers

from specformer_jax.bench.step_timer import STEPS, StepTimer, timed_head
from specformer_jax.bench.timing import Spread, ratio, repeat
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.presets import PAPER_MODELS, PRESETS, random_model

Trial = Callable[[], float]


def make_reference(config: ModelConfig) -> transformers.PreTrainedModel:
    settings = transformers.Qwen3Config(
        vocab_size=config.vocab_size,
        hidden_size=config.width,
        intermediate_size=config.layers[0].mlp_width,
        num_hidden_layers=len(config.layers),
        num_attention_heads=config.layers[0].heads,
        num_key_value_heads=config.layers[0].kv_heads,
        head_dim=config.layers[0].head_dim,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()


def fill(
    cache: transformers.Cache, config: transformers.Qwen3Config, batch: int, context: int
) -> transformers.Cache:
    shape = batch, config.num_key_value_heads, context, config.head_dim
    for layer in range(config.num_hidden_layers):
        noise = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        cache.update(noise, noise.clone(), layer)
    return cache


def timed(step: Callable[[], None], rewind: Callable[[], object]) -> Trial:
    def trial() -> float:
        began = time.perf_counter()
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - began
        rewind()
        return seconds / STEPS

    trial()
    return trial


def eager_trial(model: transformers.PreTrainedModel, batch: int, context: int) -> Trial:
    cache = fill(transformers.DynamicCache(config=model.config), model.config, batch, context)
    tokens = torch.randint(model.config.vocab_size, (batch, 1), device="cuda")

    def step() -> None:
        tokens.copy_(model(tokens, past_key_values=cache).logits.argmax(-1))

    return timed(step, rewind=lambda: cache.crop(-STEPS))


def graph_trial(model: transformers.PreTrainedModel, batch: int, context: int) -> Trial:
    """The cache is full and the last position is written again, so attention needs no mask."""
    cache = transformers.StaticCache(model.config, max_cache_len=context + 1)
    fill(cache, model.config, batch, context)
    tokens = torch.randint(model.config.vocab_size, (batch, 1), device="cuda")
    lengths = [layer.cumulative_length for layer in cache.layers]
    positions, no_mask = torch.full_like(tokens, context), {"full_attention": None}

    def step() -> None:
        output = model(tokens, no_mask, positions, past_key_values=cache)
        tokens.copy_(output.logits.argmax(-1))
        torch._foreach_sub_(lengths, 1)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return timed(graph.replay, rewind=lambda: step)  # The closure keeps the graph's inputs alive.


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PAPER_MODELS, default="qwen3-8b")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32, 64, 128])
    parser.add_argument("--k", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    model = random_model(PRESETS[options.model]).load()
    head = timed_head(max(options.k))
    timer = StepTimer(model, head, options.k, options.context)
    reference = make_reference(model.config)
    print(f"{options.model} on {model.describe_devices()}, context {options.context}.")
    for batch in options.batch_sizes:
        trials = {f"k={k}": trial for k, trial in timer.trials(batch).items()}
        for name, make in (("transformers", eager_trial), ("transformers, graph", graph_trial)):
            trials[name] = make(reference, batch, options.context)
        seconds = repeat(trials, options.rounds)
        for name, times in seconds.items():
            cost = Spread.of(1000 * time for time in times)
            print(f"batch {batch:3} {name:19} {cost:.2f} ms, {ratio(times, seconds['k=0']):.2f}x")
        trials.clear()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
