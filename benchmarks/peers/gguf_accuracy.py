"""How exactly we run a GGUF file, beside llama.cpp.

    python -m benchmarks.peers.gguf_accuracy --model FILE.gguf --original ID_OR_DIR

Both engines read our plain answers. Their logits are compared with those of the file's weights
widened to float32, by the mean KL divergence over the answers' tokens. It fails if ours are the
further, if a prompt's token ids differ from those of the original model's tokenizer, or if an
answer changes with the drafts or the batch.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from benchmarks.common import Setup, as_requests, make_parser
from benchmarks.peers.llama_cpp_peer import Context
from specformer_jax.bench.prompts import mix
from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.engine import Engine
from specformer_jax.models.checkpoint import Checkpoint, Shape
from specformer_jax.models.files import fetch_model
from specformer_jax.models.loader import ModelSource, TargetModel, choose_compute
from specformer_jax.ops import AttentionMetadata
from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.tokenizer import Tokenizer

Logits = Float[np.ndarray, "count ids"]
# `k`, the draft budget and the batch size.
SETTINGS = [(0, None, 7), (4, None, 1), (6, 1.5, 4), ("auto", None, 2)]


class Widened(Checkpoint):
    def __init__(self, base: Checkpoint) -> None:
        self._base = base

    def __contains__(self, name: str) -> bool:
        return name in self._base

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> np.ndarray:
        return self._base.read(name, shape, part)


def our_logits(model: TargetModel, length: int, count: int) -> Callable[[list[int]], Logits]:
    """At a text's last `count` positions."""

    @jax.jit
    def forward(params: dict, tokens: jax.Array, size: jax.Array) -> jax.Array:
        metadata = AttentionMetadata.ragged(jnp.zeros(1, jnp.int32), size[None], length, length)
        final = model.module(params, tokens, model.module.new_caches(1, length), metadata).final
        return model.module.logits(params, final[size - count + jnp.arange(count)]).values

    return lambda ids: np.asarray(forward(model.params, np.resize(ids, length), len(ids)))


def divergence(reference: Logits, other: Logits) -> float:
    p, q = (
        x - np.logaddexp.reduce(x, axis=1)[:, None] for x in map(np.float64, (reference, other))
    )
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())


def main() -> None:
    parser = make_parser(__doc__, rounds=None)
    parser.add_argument("--original", required=True, help="the model that the file was made from")
    parser.add_argument("--prompts", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=16, help="of each answer")
    parser.add_argument("--context", type=int, default=32, help="a longer prompt keeps its end")
    options = parser.parse_args()
    setup, faults = Setup(options), []

    original = Tokenizer.load(fetch_model(options.original, None, weights=False).folder)
    texts = list(mix(setup.sets.values()))
    equal = sum(setup.tokenizer.encode_prompt(x) == original.encode_prompt(x) for x in texts)
    print(f"Token ids equal the original tokenizer's in {equal} of {len(texts)} prompts.")
    if equal < len(texts):
        faults.append("token ids")

    prompts = [ids[-options.context :] for ids in setup.prompts(options.prompts)]
    requests = as_requests(prompts, Sampling(options.tokens, ignore_eos=True))
    answers = []
    for k, budget, batch_size in SETTINGS:
        config = EngineConfig(setup.drafter, k, budget, batch_size)
        done = Engine(setup.model, setup.tokenizer, config).complete(requests)
        answers.append([completion.token_ids for completion in done])
    equal = sum(all(x == each[0] for x in each) for each in zip(*answers, strict=True))
    print(f"{equal} of {len(prompts)} answers are equal at each (k, budget, batch) of {SETTINGS}.")
    if equal < len(prompts):
        faults.append("answers")

    length = options.context + options.tokens
    model = setup.model
    compute = choose_compute(replace(model.config, bits_per_weight=None), model.mesh)
    widened = ModelSource.load(
        replace(model, checkpoint=Widened(model.checkpoint), compute=compute)
    )
    reference = our_logits(widened, length, options.tokens)
    engines = {"ours": our_logits(model, length, options.tokens)}
    for flash in False, True:
        context = Context(Path(setup.model.name), 1, length, flash)
        engines[f"llama.cpp fa={flash:d}"] = partial(context.last_logits, count=options.tokens)
    found: dict[str, list[float]] = {name: [] for name in engines}
    for ids in map(list, map(itertools.chain, prompts, answers[0])):
        expected = reference(ids[:-1])
        for name, logits in engines.items():
            found[name].append(divergence(expected, logits(ids[:-1])))
    for name, values in found.items():
        print(f"KL of {name}: {np.mean(values):.5f} ({min(values):.5f} to {max(values):.5f})")
    if min(found, key=lambda name: np.mean(found[name])) != "ours":
        faults.append("logits")
    if faults:
        raise SystemExit(f"Failed: {', '.join(faults)}.")


if __name__ == "__main__":
    main()
