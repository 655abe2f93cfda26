"""The flags of `specformer bench`."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specformer_jax.cli.flags import (
    Dtype,
    MeshLayout,
    ModelRevision,
    Quantization,
    SamplingFlags,
    TemplateOptions,
    TokenizerSource,
    flag,
    is_count,
)
from specformer_jax.cli.inputs import PromptFlags
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import as_path, explain_failure, write_atomically

if TYPE_CHECKING:
    from specformer_jax.bench.report import SweepReport
    from specformer_jax.bench.step_report import StepReport


@dataclass(frozen=True)
class GridFlags:
    k: Annotated[
        list[str] | None,
        flag("N,auto", "The numbers of draft tokens per step to try. Default: 4,auto."),
    ] = None
    batch_size: Annotated[
        list[str] | None, flag("N,N", "The batch sizes to try. Default: 1,4,16.")
    ] = None
    rounds: Annotated[int, flag("N", "How often each timing is repeated.", min=1)] = 3
    dtype: Dtype = None
    mesh: MeshLayout = None

    def draft_lengths(self) -> list[Any]:
        """Without 0, since plain decoding is the baseline anyway."""
        lengths = [k for k in _parse_list("--k", self.k, 0, "auto") if k]
        if self.k and not lengths:
            raise SpecformerError(
                "--k 0 is plain decoding, which always runs. Add a length to try."
            )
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
    model: Annotated[
        str | None,
        flag("ID_OR_DIR", "The target model. Default: the model of the first trained head."),
    ] = None
    head: Annotated[
        list[str] | None,
        flag(
            "DIR|shipped|mtp|lookup",
            "A head to measure. Can be repeated. Default: the model's default drafter.",
        ),
    ] = None
    revision: ModelRevision = None
    tokenizer: TokenizerSource = None
    quantization: Quantization = None
    draft_model: Annotated[
        list[str] | None, flag("ID_OR_DIR", "A draft model to measure. Can be repeated.")
    ] = None
    draft_budget: Annotated[
        list[str] | None, flag("X,none", "The draft budgets to try with each --k. Default: none.")
    ] = None
    template_option: TemplateOptions = None
    input: Annotated[
        list[str] | None,
        flag(
            "FILE",
            "Read prompts from here, and report on each file separately. Can be repeated. "
            "Default: four built-in sets of four.",
        ),
    ] = None
    suite: Annotated[
        str | None, flag("paper", "Take the SpecFormer paper's six benchmarks from --input.")
    ] = None
    limit: Annotated[int, flag("N", "The most prompts to take from each file or set.", min=1)] = 80
    skip_loops: Annotated[
        bool, typer.Option("--skip-loops", help="Leave out prompts whose answer repeats itself.")
    ] = False
    acceptance_only: Annotated[
        bool,
        typer.Option(
            "--acceptance-only", help="Measure only the acceptance length, without any timing."
        ),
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
    max_new_tokens: Annotated[int, flag("N", "The most tokens in an answer.", min=2)] = 128


@dataclass(frozen=True)
class RandomWeightFlags:
    random_weights: Annotated[
        str | None,
        flag(
            "qwen3-4b|qwen3-8b|qwen3-14b|qwen3-30b-a3b",
            "Time steps on random weights of this shape, without a download.",
        ),
    ] = None
    acceptance: Annotated[
        float, flag("P", "The assumed chance that a draft is right, for --random-weights.")
    ] = 0.6
    context: Annotated[
        int, flag("N", "The length of each sequence, for --random-weights.", min=1)
    ] = 512


def refuse_flags(reason: str, *groups: Any) -> None:
    """A flag that would be ignored is refused."""
    for group in groups:
        for name, value in vars(group).items():
            if value != getattr(type(group), name):
                raise SpecformerError(f"--{name.replace('_', '-')} {reason}. Leave it out.")


@dataclass(frozen=True)
class ReportFlags:
    output: Annotated[
        str | None,
        flag("DIR", "Also write the report to this folder, as JSON, Markdown and plots."),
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
                    f"{self.output} already holds a report. Name another folder, or add "
                    "--overwrite."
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
