"""What plain and drafted steps move and compute on an H100, and the limits that they must keep."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from itertools import product
from typing import Any

from flax.traverse_util import flatten_dict
from jax.stages import Traced

from benchmarks.compilers import h100
from benchmarks.compilers.dump import dump
from benchmarks.compilers.hlo import Program
from benchmarks.compilers.programs import DTYPE, Steps, bytes_a_chip
from benchmarks.compilers.quantized import abstract_matrix
from benchmarks.compilers.results import Results
from benchmarks.compilers.traffic import Kernel, Step, flops_of, moved_by
from specformer_jax.errors import SpecformerError
from specformer_jax.models.mesh import model_axes
from specformer_jax.models.presets import PRESETS
from specformer_jax.training.config import load_train_config

# Each one's preset, config and format.
MODELS = {
    "Qwen3-8B": ("qwen3-8b", "qwen3-8b-gpu.yaml", None),
    "Qwen3-8B in FP8": ("qwen3-8b", "qwen3-8b-gpu.yaml", "FP8 by column"),
    "Qwen3-30B-A3B": ("qwen3-30b-a3b", "qwen3-30b-a3b.yaml", None),
}
BATCHES, CONTEXTS, K, DRAFT_BUDGET = (1, 32, 128), (512, 4096), 4, 2
# Of a plain step over what it needs, and of a drafted step over a plain one.
MAX_OVER_NEED, MAX_OVER_PLAIN = 1.1, 1.2
# JAX's kernel also reads the eighth of the experts that no token of this batch chose. That misses
# the limit, and must not get worse.
KNOWN_MISSES = {("Qwen3-30B-A3B", 32): 1.15}
# The shipped head's, with that budget.
ACCEPTANCE_LENGTH = 2.31
LAYERS = 3


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    gpus: int = 1
    k: int = 0
    draft_budget: int | None = None
    # Those that are compiled. None: all.
    layers: int | None = None

    @property
    def steps(self) -> Steps:
        preset, config, quantization = MODELS[self.model]
        base = replace(PRESETS[preset], layers=PRESETS[preset].layers[: self.layers])
        return Steps(
            load_train_config(h100.CONFIGS / config),
            base,
            h100.mesh_of(base, self.gpus),
            h100.BACKEND.for_quantized_model() if quantization else h100.BACKEND,
            h100.CHIP.usable_bytes,
            max(CONTEXTS),
            quantize=quantization and partial(abstract_matrix, quantization),
        )

    def trace(self) -> tuple[Traced, dict[str, Any]]:
        return self.steps.decode(self.batch, self.k, self.draft_budget), {}


class StepCosts:
    """It prints its tables as it goes, and gives the faults."""

    def __init__(self, results: Results, layers: int) -> None:
        self._results, self._layers = results, layers

    def faults(self) -> Iterator[str]:
        print(
            "| Model | Batch | Context | GPUs | Needed, GB | Plain, GB | Drafted, GB "
            "| Ratios with no L2 cache | TFLOP | Modelled ms | Modelled speedup |\n"
            + "|---" * 11
            + "|"
        )
        for model, batch, context in product(MODELS, BATCHES, CONTEXTS):
            yield from self._row(_on_fewest_gpus(model, batch, context), context)
        for model, batch in KNOWN_MISSES:
            print(f"\n{model} is known to miss {MAX_OVER_NEED}x at batch {batch}.")
        print("\n| Batch | Plain, ms | Measured | --k 4, ms | Measured |\n" + "|---" * 5 + "|")
        for batch, measured in h100.MEASURED.items():
            steps = (self._kernels(Case("Qwen3-8B", batch, k=k), 512) for k in (0, 4))
            pairs = zip(map(_milliseconds, steps), measured, strict=True)
            print(f"| {batch} |", " | ".join(f"{a} | {b}" for a, b in pairs), "|", flush=True)
        print()

    def _row(self, case: Case, context: int) -> Iterator[str]:
        plain = self._kernels(case, context)
        drafted = self._kernels(replace(case, k=K, draft_budget=DRAFT_BUDGET), context)
        need = _needed(case, context)
        over_need, over_plain = moved_by(plain) / need, moved_by(drafted) / moved_by(plain)
        cells = [
            *(case.model, case.batch, context, case.gpus, f"{need / 1e9:.1f}"),
            f"{moved_by(plain) / 1e9:.1f} ({over_need:.2f}x)",
            f"{moved_by(drafted) / 1e9:.1f} ({over_plain:.2f}x)",
            f"{_touched(plain) / need:.2f}x, {_touched(drafted) / _touched(plain):.2f}x",
            ", ".join(f"{flops_of(step) / 1e12:.2f}" for step in (plain, drafted)),
            ", ".join(map(_milliseconds, (plain, drafted))),
            f"{ACCEPTANCE_LENGTH * h100.seconds_of(plain) / h100.seconds_of(drafted):.2f}x",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        name = f"{case.model}, batch {case.batch}, context {context}"
        most = KNOWN_MISSES.get((case.model, case.batch), MAX_OVER_NEED)
        if not 0.99 <= over_need <= most:  # With less, the count has missed something.
            yield f"{name}: a plain step moves {over_need:.2f}x what it needs."
        if over_plain > MAX_OVER_PLAIN + _experts_of_drafts(case) / moved_by(plain):
            yield f"{name}: a drafted step moves {over_plain:.2f}x what a plain one does."

    def _kernels(self, case: Case, context: int) -> list[Kernel]:
        case = replace(case, layers=self._layers)
        by_context = self._results.get(str(case), partial(_count, case))
        return [Kernel(*kernel) for kernel in by_context[CONTEXTS.index(context)]]


def _count(case: Case) -> list[list[Kernel]]:
    """For each context, at the model's full depth."""
    program = Program(dump(case.trace, stops_at=".ptx").text)
    missing = len(PRESETS[MODELS[case.model][0]].layers) - len(case.steps.base.layers)
    window = case.steps.config.head.window

    def at(context: int) -> list[Kernel]:
        # The step's own tokens end the context, and a window begins within a page.
        own = partial(h100.own_count, positions=context, drafter_positions=min(window + 1, context))
        step = Step(program, context, case.k, own, h100.MAX_CACHED)
        return _deepened(step.kernels(), missing)

    return [at(context) for context in CONTEXTS]


def _deepened(kernels: list[Kernel], missing: int) -> list[Kernel]:
    """The layers are alike, so what runs from one's attention to the next's is repeated."""
    *_, start, end = (i for i, k in enumerate(kernels) if k.scope.endswith("/attention/ffi_call"))
    layer = [k._replace(launches=k.launches * (1 + missing)) for k in kernels[start:end]]
    return [*kernels[:start], *layer, *kernels[end:]]


def _on_fewest_gpus(model: str, batch: int, context: int) -> Case:
    """That hold the weights, the head and the whole batch's cache."""
    for gpus in model_axes(PRESETS[MODELS[model][0]]):
        case = Case(model, batch, gpus)
        with contextlib.suppress(SpecformerError):
            if replace(case.steps, length=context).pool_size(batch).holds_full_batch():
                return case
    raise ValueError(f"No mesh holds {batch} sequences of {context} tokens of {model}.")


def _needed(case: Case, context: int) -> float:
    """On one GPU: the live cache, and the weights that a plain step uses if routed at random."""
    layers, (dense, experts, share) = case.steps.base.layers, _weights(case)
    token = 2 * layers[0].kv_heads_of_shard(case.gpus) * layers[0].head_dim * DTYPE.itemsize
    cache = case.batch * context * len(layers) * token
    return cache + dense + experts * (1 - (1 - share) ** case.batch)


def _experts_of_drafts(case: Case) -> float:
    """The most that they can add, since the compiled program does not show which coincide."""
    _, experts, share = _weights(case)
    return experts * min(case.batch * DRAFT_BUDGET * share, (1 - share) ** case.batch)


def _weights(case: Case) -> tuple[int, int, float]:
    """The bytes that every step reads, those of the experts, and one token's share of these."""
    steps = case.steps
    weights, spec = flatten_dict(steps.base_weights(), sep="/"), steps.base.layers[0].experts
    del weights["embedding"]
    experts = bytes_a_chip([x for path, x in weights.items() if fnmatch(path, "*/experts/*/*")])
    return bytes_a_chip(weights) - experts, experts, spec.per_token / spec.count if spec else 0


def _touched(kernels: list[Kernel]) -> float:
    return sum((k.moved + k.cached) * k.launches for k in kernels)


def _milliseconds(kernels: list[Kernel]) -> str:
    return f"{1e3 * h100.seconds_of(kernels):.1f}"
