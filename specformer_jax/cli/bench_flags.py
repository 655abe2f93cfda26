"""The flags of `specformer bench`."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specformer_jax.cli.flags import SamplingFlags, flag, is_count
from specformer_jax.cli.inputs import PromptFlags
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import as_path, explain_failure, write_atomically

if TYPE_CHECKING:
    from specformer_jax.bench.report import SweepReport
    from specformer_jax.bench.step_report import StepReport


@dataclass(frozen=True)
class GridFlags:
    k: Annotated[list[str] | None, flag("N,auto", "Draft lengths to try. Default: 4,auto.")] = None
    batch_size: Annotated[list[str] | None, flag("N,N", "Batch sizes. Default: 1,4,16.")] = None
    rounds: Annotated[int, flag("N", "How often each timing is repeated.", min=1)] = 3
    dtype: Annotated[str | None, flag("float32|bfloat16", "As in decode.")] = None
    mesh: Annotated[str | None, flag("data=N,model=M", "The device layout.")] = None

    def draft_lengths(self) -> list[Any]:
        """Without 0, since plain decoding is the baseline anyway."""
        lengths = [k for k in _parse_list("--k", self.k, 0, "auto") if k]
        if self.k and not lengths:
            raise SpecformerError("--k 0 is plain decoding, the baseline. Add a length to try.")
        return lengths

    def batch_sizes(self) -> list[int]:
        return sorted(_parse_list("--batch-size", self.batch_size, 1))


def _split(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",")]


def _parse_list(name: str, values: list[str] | None, lowest: int, *words: str) -> list[Any]:
    parts = _split(values)
    for part in parts:
        if part not in words and not (is_count(part) and int(part) >= lowest):
            wanted = " or ".join([f"whole numbers from {lowest}", *words])
            raise SpecformerError(f"{name} has {part!r}. Give {wanted}, with commas between them.")
    return list(dict.fromkeys(part if part in words else int(part) for part in parts))


@dataclass(frozen=True)
class SubjectFlags(PromptFlags):
    model: Annotated[str | None, flag("ID_OR_DIR", "Default: the first trained head's.")] = None
    head: Annotated[
        list[str] | None, flag("DIR|shipped|mtp|lookup", "A head. Repeats. Default: as in decode.")
    ] = None
    revision: Annotated[str | None, flag("REV", "As in decode.")] = None
    tokenizer: Annotated[str | None, flag("ID_OR_DIR", "As in decode.")] = None
    quantization: Annotated[str | None, flag("q8_0|q4_0", "As in decode.")] = None
    draft_model: Annotated[
        list[str] | None, flag("ID_OR_DIR", "A draft model to measure. Repeats.")
    ] = None
    draft_budget: Annotated[
        list[str] | None, flag("X,none", "Budgets to try with each --k, as in decode.")
    ] = None
    template_option: Annotated[list[str] | None, flag("KEY=VALUE", "As in decode.")] = None
    input: Annotated[
        list[str] | None,
        flag("FILE", "Prompts. Each file is a set. Repeats. Default: 16 built-in prompts."),
    ] = None
    suite: Annotated[
        str | None, flag("paper", "Take the paper's six benchmarks from the folder --input.")
    ] = None
    limit: Annotated[int, flag("N", "The most prompts from each set.", min=1)] = 80
    skip_loops: Annotated[
        bool, typer.Option("--skip-loops", help="First drop the prompts whose answer loops.")
    ] = False
    acceptance_only: Annotated[
        bool, typer.Option("--acceptance-only", help="Only tokens a step: one pass, no baseline.")
    ] = False

    def draft_budgets(self) -> list[float | None]:
        parts = _split(self.draft_budget) or ["none"]
        for part in parts:
            if part != "none" and not (re.fullmatch(r"\d{0,3}\.?\d{1,6}", part) and float(part)):
                raise SpecformerError(
                    f"--draft-budget has {part!r}. Give numbers above 0, or none."
                )
        return list(dict.fromkeys(None if part == "none" else float(part) for part in parts))


@dataclass(frozen=True)
class BenchSamplingFlags(SamplingFlags):
    max_new_tokens: Annotated[int, flag("N", "The longest answer.", min=2)] = 128


@dataclass(frozen=True)
class RandomWeightFlags:
    random_weights: Annotated[
        str | None,
        flag(
            "qwen3-4b|qwen3-8b|qwen3-14b|qwen3-30b-a3b",
            "Time steps at this size, with no download.",
        ),
    ] = None
    acceptance: Annotated[
        float, flag("P", "With --random-weights: the assumed chance that a draft is right.")
    ] = 0.6
    context: Annotated[int, flag("N", "With --random-weights: tokens in each row.", min=1)] = 512


def refuse_flags(reason: str, *groups: Any) -> None:
    """A flag that would be ignored is refused."""
    for group in groups:
        for name, value in vars(group).items():
            if value != getattr(type(group), name):
                raise SpecformerError(f"--{name.replace('_', '-')} {reason}. Leave it out.")


@dataclass(frozen=True)
class ReportFlags:
    output: Annotated[
        str | None, flag("DIR", "Gets JSON, Markdown and plots. Markdown also goes to stdout.")
    ] = None
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the report in --output.")
    ] = False

    def check(self) -> None:
        from specformer_jax.bench.report import FILES

        if self.output is None:
            return
        folder = as_path(self.output)
        write_atomically(folder / ".trial", b"")
        with explain_failure("write", folder):
            (folder / ".trial").unlink()
            if not self.overwrite and any((folder / name).exists() for name in FILES):
                raise SpecformerError(
                    f"{self.output} holds a report. Name another folder, or add --overwrite."
                )

    def write(self, report: "SweepReport | StepReport") -> None:
        """No file of an earlier report is left beside the new."""
        from specformer_jax.bench.report import FILES

        if self.output is None:
            return
        folder, files = as_path(self.output), report.files()
        for name in FILES:
            if name in files:
                write_atomically(folder / name, files[name])
            else:
                (folder / name).unlink(missing_ok=True)
