"""Puts the programs of the Qwen3 configs and of `specformer check` through the TPU compiler.

It needs no chip: run `make tpu-compile`. Figures are for one chip. Rows are kept in a file, so a
second run goes on where the first stopped: delete it after a change.
"""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax
from jax.experimental import topologies
from jax.sharding import Mesh
from jax.stages import Traced

from benchmarks.compilers.cache_copies import Pool, cache_copies
from benchmarks.compilers.check_programs import check_programs, workload_on
from benchmarks.compilers.dump import dump
from benchmarks.compilers.hlo import Program
from benchmarks.compilers.programs import DTYPE, Steps, bytes_a_chip
from benchmarks.compilers.results import Results
from benchmarks.compilers.traffic import Step, flops_of, moved_by
from specformer_jax.models.chips import CHIPS
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.mesh import make_mesh
from specformer_jax.models.presets import PAPER_MODELS, PRESETS
from specformer_jax.ops.select import kernels_for
from specformer_jax.training.config import TrainConfig, load_train_config
from specformer_jax.training.planning.cost_model import CostModel

CONFIGS = Path(__file__).parents[2] / "configs"
FORMAT_VERSION = 4
SLICE_CHIPS, K, BATCHES = 8, 4, (1, 128)
COMPARED_MODEL, MAX_BYTES = "qwen3-8b", 1.2
# A shared budget against the fixed k that verifies as many drafts.
DRAFT_BUDGET, MAX_ARITHMETIC = 2, 1.1
# Each config's chips. Training a DSpark head of a billion weights takes more than a v5e has.
CHIPS_OF = {**dict.fromkeys(PAPER_MODELS, ("v5e", "v6e")), "qwen3-8b-dspark": ("v6e",)}
CHECK = "check"


@dataclass(frozen=True)
class Case:
    model: str
    chip: str
    layers: int | None
    generates_code: bool
    step: str = "decode"
    batch: int = 0
    k: int = 0
    draft_budget: float | None = None

    @property
    def config(self) -> TrainConfig:
        changes = ["head.aux_layers=null"] if self.layers and "dspark" in self.model else []
        return load_train_config(CONFIGS / f"{self.model}.yaml", changes)

    @property
    def base(self) -> ModelConfig:
        whole = PRESETS[self.model.removesuffix("-dspark")]
        return replace(whole, layers=whole.layers[: self.layers])


def programs_of_check(chip: str, devices: Sequence[jax.Device]) -> dict[str, Callable[[], Traced]]:
    workload = workload_on("tpu", chip, SLICE_CHIPS)
    mesh = make_mesh(workload.config.mesh, workload.whole, devices)
    return check_programs(workload, mesh, kernels_for("tpu", DTYPE), CHIPS[chip].usable_bytes)


def trace(case: Case) -> tuple[Traced, dict[str, object]]:
    """With what else the chip holds meanwhile."""
    devices = topologies.get_topology_desc(f"{case.chip}:2x4", "tpu").devices
    if case.model == CHECK:
        return programs_of_check(case.chip, devices)[case.step](), {"beside": 0}
    mesh = make_mesh(case.config.mesh, case.base, devices)
    if case.batch == 1:
        mesh = Mesh(mesh.devices[:1], mesh.axis_names)
    memory = CHIPS[case.chip].usable_bytes
    steps = Steps(case.config, case.base, mesh, kernels_for("tpu", DTYPE), memory)
    weights = steps.base_weights()
    shared = bytes_a_chip(weights["embedding"])
    if case.step == "teacher":
        traced, facts = steps.teacher(), {"beside": bytes_a_chip(steps.head_in_training()) - shared}
    elif case.step == "student":
        traced = steps.student(steps.teacher().out_info)
        facts = {"beside": bytes_a_chip(weights) - shared}
    else:
        decoding = partial(steps.decode, k=case.k, draft_budget=case.draft_budget)
        traced = (decoding if case.step == "decode" else steps.prefill)(case.batch)
        caches = traced.out_info[0].target
        facts = {
            "beside": -shared if case.k else 0,  # The drafter's embedding is the model's own.
            "cache": sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(caches)) / mesh.size,
            "pool": Pool.of(traced, mesh, steps.length),
        }
    return traced, facts


def measure(case: Case) -> dict[str, float]:
    """Every buffer has its place before machine code is made, which takes ten times as long."""
    stops_at = None if case.generates_code else "after_buffer_assignment.txt"
    text, memory_report, buffers, facts = dump(partial(trace, case), stops_at)
    total = re.findall(r"Total bytes: (\d+)", memory_report)[0]
    scratch = re.findall(r"size (\d+), preallocated-temp", buffers)
    row = {"peak": int(total) + facts["beside"], "scratch": sum(map(int, scratch))}
    if "cache" not in facts:
        return row
    row |= {"cache": facts["cache"], "copies": len(cache_copies(text, Pool(*facts["pool"])))}
    if case.step == "decode":
        kernels = Step(Program(text), Steps.length, case.k).kernels()
        row |= {"moved": moved_by(kernels), "flops": flops_of(kernels)}
    return row


class Table:
    def __init__(self, file: Path) -> None:
        self._results = Results(file)
        self.faults: list[str] = []

    def cells(self, case: Case) -> Iterator[str]:
        """One line: a model on a slice."""
        yield from (case.model, f"{case.chip}-{SLICE_CHIPS}")
        for step in ("teacher", "student"):
            yield _gb(self._row(replace(case, step=step))["peak"])
        yield _gb(sum(CostModel.on_chips(case.config, case.base, SLICE_CHIPS).training().values()))
        rows = {batch: self._row(replace(case, batch=batch, k=K)) for batch in BATCHES}
        yield from (_gb(row["peak"]) for row in rows.values())
        yield from (_gb(rows[max(BATCHES)][part]) for part in ("cache", "scratch"))
        for batch, row in rows.items():
            if case.model != COMPARED_MODEL:
                yield ""
                continue
            plain = self._row(replace(case, batch=batch))["moved"]
            if row["moved"] > MAX_BYTES * plain:
                self.faults.append(f"{case.chip}, batch {batch}: drafts cost too many bytes.")
            yield f"{row['moved'] / 1e9:.2f} / {plain / 1e9:.2f} = {row['moved'] / plain:.2f}x"

    def arithmetic(self, case: Case) -> str:
        wide = replace(case, batch=max(BATCHES))
        self._row(replace(wide, step="prefill", k=K))
        fixed = self._row(replace(wide, k=DRAFT_BUDGET))["flops"]
        shared = self._row(replace(wide, k=K, draft_budget=DRAFT_BUDGET))["flops"]
        if shared > MAX_ARITHMETIC * fixed:
            self.faults.append(f"{case.chip}: a shared budget costs too much arithmetic.")
        return (
            f"{case.model} on {case.chip}, {wide.batch} rows: a step with --k {K} --draft-budget "
            f"{DRAFT_BUDGET} has {shared / 1e9:.0f} GFLOP a chip, and one with --k {DRAFT_BUDGET} "
            f"{fixed / 1e9:.0f}: {shared / fixed:.2f}x."
        )

    def check(self, chip: str, generates_code: bool) -> Iterator[str]:
        """The kernels go on to machine code in any case, since only there can they be refused."""
        for name in programs_of_check(chip, jax.devices("cpu")):
            case = Case(CHECK, chip, None, generates_code or name.startswith("attention"), name)
            yield f"check on {chip}, {name}: {_gb(self._row(case)['peak'])} GB a chip."

    def _row(self, case: Case) -> dict[str, float]:
        row = self._results.get(f"version {FORMAT_VERSION}: {case}", partial(measure, case))
        if row["peak"] > CHIPS[case.chip].usable_bytes:
            self.faults.append(f"{case}: it does not fit.")
        if row.get("copies") or (case.batch > 1 and row["scratch"] > row["cache"] / 2):
            self.faults.append(f"{case}: it copies the cache.")
        return row


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = [*CHIPS_OF, CHECK]
    parser.add_argument("--models", nargs="+", default=models, choices=models)
    parser.add_argument("--chips", nargs="+", default=["v5e", "v6e"], choices=["v5e", "v6e"])
    parser.add_argument("--layers", type=int, help="fewer than the model's, for a quick look")
    parser.add_argument("--generate-code", action="store_true", help="compile to the very end")
    parser.add_argument("--rows", type=Path, default=Path("runs/tpu-compile.json"))
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", SLICE_CHIPS)  # They stand in, to list the programs.

    titles = ["Model", "Slice", "Teacher", "Student", "Memory check"]
    titles += [*(f"Decode {batch}" for batch in BATCHES), "Its cache", "Its scratch"]
    titles += [f"Moved at {batch}" for batch in BATCHES]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|", flush=True)
    table = Table(options.rows)
    for model in options.models:
        for chip in (chip for chip in options.chips if chip in CHIPS_OF.get(model, ())):
            case = Case(model, chip, options.layers, options.generate_code)
            print("|", " | ".join(table.cells(case)), "|", flush=True)
    for chip in options.chips if COMPARED_MODEL in options.models else ():
        print(table.arithmetic(Case(COMPARED_MODEL, chip, options.layers, options.generate_code)))
    for chip in options.chips if CHECK in options.models else ():
        for line in table.check(chip, options.generate_code):
            print(line, flush=True)
    if table.faults:
        raise SystemExit("\n".join(table.faults))


if __name__ == "__main__":
    main()
