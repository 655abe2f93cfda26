"""Shows how fast a model decodes with a LoRA on every linear layer, against its base.

    python -m benchmarks.engine.adapter_speed [--rank 16] [--batch-sizes 1 16] [--k 0 4]

The adapter is random and in float32, as peft saves one. It compares the times of steps, so that
what either model writes does not count.
"""

import argparse
import itertools
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.common import Setup, as_requests, make_parser, time_full_batch
from specformer_jax.bench.markdown import table
from specformer_jax.bench.timing import Spread, ratio, repeat
from specformer_jax.engine.engine import Engine
from specformer_jax.files.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.weights import weight_table
from specformer_jax.sampling.params import Sampling


def write_adapter(folder: Path, base: TargetModel, rank: int) -> None:
    rng, tensors = np.random.default_rng(0), {}
    for weight in weight_table(base.config):
        if weight.is_kernel and weight.path.startswith("layer_"):
            for name, (outputs, inputs) in weight.tensors.items():
                module = f"base_model.model.{name.removesuffix('.weight')}"
                for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                    values = rng.normal(0, 0.003, shape).astype(np.float32)
                    tensors[f"{module}.lora_{side}.weight"] = values
    safetensors.numpy.save_file(tensors, folder / ADAPTER_WEIGHTS)
    config = {"peft_type": "LORA", "base_model_name_or_path": base.name, "r": rank}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))


def measure(
    setups: dict[str, Setup], size: int, k: int, options: argparse.Namespace
) -> dict[str, object]:
    requests = as_requests(setups["Base"].prompts(size), Sampling(options.tokens))

    def step_milliseconds(engine: Engine) -> float:
        stats = time_full_batch(engine, requests).stats
        return 1e3 * stats.decode_seconds * size / stats.steps

    trials = {
        name: partial(step_milliseconds, setup.engine(k, size, endless=True))
        for name, setup in setups.items()
    }
    repeat(trials, 1)
    times = repeat(trials, options.rounds)
    return {
        "Batch": size,
        "k": k,
        **{f"{name}, ms": f"{Spread.of(values):.2f}" for name, values in times.items()},
        "Speed with it": f"{ratio(times['Base'], times['Adapter']):.3f}",
    }


def main() -> None:
    parser = make_parser(__doc__, rounds=9)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--k", type=int, nargs="+", default=[0, 4])
    parser.add_argument("--tokens", type=int, default=48, help="tokens a sequence and turn")
    options = parser.parse_args()

    base = Setup(options)
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder), base.model, options.rank)
        adapted = Setup(argparse.Namespace(**{**vars(options), "model": folder}))
        adapted.drafter = base.drafter
        grid = itertools.product(options.batch_sizes, options.k)
        print(table([measure({"Base": base, "Adapter": adapted}, *x, options) for x in grid]))


if __name__ == "__main__":
    main()
