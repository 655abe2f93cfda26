"""`specformer train` and `specformer distill`."""

import contextlib
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from specformer_jax.cli.failures import stop
from specformer_jax.cli.flags import flag
from specformer_jax.cli.terminal import explain_wait, say
from specformer_jax.errors import SpecformerError
from specformer_jax.platform.accelerators import warn_of_idle_accelerator
from specformer_jax.progress import Progress

if TYPE_CHECKING:
    from specformer_jax.training.config import TrainConfig
    from specformer_jax.training.planning.saved_config import SavedConfig

ConfigFile = Annotated[str | None, flag("FILE", "Read settings from this YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Settings that override the file, such as train.steps=100."
    ),
]
DryRun = Annotated[
    bool,
    typer.Option(
        "--dry-run", help="Print the plan with its estimated memory and time, without training."
    ),
]
Minutes = Annotated[
    float | None, flag("N", "Size the corpus for a run of this many minutes. Needs --dry-run.")
]
MAX_MINUTES = 1_000_000


def train(
    config: ConfigFile = None,
    dry_run: DryRun = False,
    minutes: Minutes = None,
    overrides: Overrides = None,
) -> None:
    """Train a draft head for a model. Run the same command again to resume.

    \b
      specformer train model=NAME output_dir=DIR

    With no --config, the other keys are chosen for the model and the devices, and saved in
    DIR/config.yaml. A file with format_version: 2 gets the same defaults. docs/training.md and
    docs/config.md explain them all.

    \b
    Keys:
      model, revision        the model: a hub name, folder, GGUF file or LoRA
      output_dir             the run's folder
      seed, dtype, quantization, tokenizer, mesh, template_options,
      format_version
    The corpus, as data.KEY:
      sources                prompt files or data sets. Default: the model's own
      answer_tokens          its size
      corpus                 its folder, which runs may share
      k, draft_budget, head, draft_model
                             speculative decoding during distillation
      answers, max_new_tokens, max_length, temperature, raw, skip_bad,
      validation_prompts, shard_prompts, batch_size
    The head, as head.KEY:
      kind                   specformer-plus, specformer, medusa, hass,
                             eagle3, dflash, dflash2 or dspark
      depth, vocabulary      how many drafts, and from how many tokens
      positional_ffn, draft_attention, mlp_width, chooser_width, window,
      max_drafts             of the default kind. Others: docs/config.md
    Optimisation, as train.KEY:
      epochs, steps          the length of the run
      init_from              a head to start from, or shipped
      batch_size, pack_length, slice_length, optimizer, learning_rate,
      final_learning_rate, warmup, adam_epsilon, weight_decay,
      max_gradient_norm, checkpoint_every, validate_every, log_every,
      compare_seconds, cache_gb, cache_dir
    """
    if minutes is not None and not (dry_run and 0 < minutes <= MAX_MINUTES):
        raise SpecformerError(
            f"--minutes takes a number above 0 and up to {MAX_MINUTES:,}, and needs --dry-run, "
            "which prints the command for a run of that length."
        )
    chosen = _open_config(config, overrides)
    if dry_run:
        _dry_run(chosen, config, overrides or [], minutes)
        return
    with _resumable_run(chosen, "Compiling.") as (settings, progress):
        from specformer_jax.cli.train_report import say_figures, say_outlook
        from specformer_jax.training import run

        result = run.train(settings, progress)
        plot = run.save_curves(settings, result)
    say_figures(settings, result)
    if result.growth:
        say_outlook(result, _command("train", "--config", result.growth.file))
    say(f"\nIts curves are in {plot}. Try it:" if plot else "\nTry it:")
    flags = [word for pair in settings.model_flags.items() for word in pair]
    prompt = "--prompt", "Why is the sky blue?"
    print(_command("decode", "--head", result.head, *flags, *prompt, "--compare"))


def distill(config: ConfigFile = None, overrides: Overrides = None) -> None:
    """Write only the corpus of the model's answers, which several heads can share.

    It takes the keys that `specformer train --help` lists.
    """
    chosen = _open_config(config, overrides)
    with _resumable_run(chosen, "Reading the corpus.") as (settings, progress):
        from specformer_jax.training import run

        run.distill(settings, progress)
    say("The corpus is ready. Train a head on it:")
    print(_command("train", *(["--config", config] if config else []), *(overrides or ())))


def _dry_run(
    chosen: "SavedConfig", file: str | None, overrides: list[str], minutes: float | None
) -> None:
    from specformer_jax.cli.train_plan import print_fitted_plan, print_plan

    if minutes is None:
        print_plan(chosen)
        return
    size = print_fitted_plan(chosen, lambda key: chosen.open([*overrides, key], file), minutes)
    print("\nTo start it:\n")
    print(_command("train", *(["--config", file] if file else []), *overrides, size))


def _open_config(file: str | None, overrides: list[str] | None) -> "SavedConfig":
    warn_of_idle_accelerator()
    with explain_wait("Starting JAX.", seconds=0.5):
        from specformer_jax.training.planning.saved_config import SavedConfig

    with explain_wait("Choosing settings for the model and the devices."):
        return SavedConfig.open(overrides or (), file)


@contextlib.contextmanager
def _resumable_run(
    chosen: "SavedConfig", after_distilling: str
) -> Iterator[tuple["TrainConfig", Progress]]:
    """Between the tasks that have a bar, it says what the run is busy with."""
    from specformer_jax.cli.progress import show_progress
    from specformer_jax.training.interrupts import Interrupted

    afterwards = {
        "Distilling": after_distilling,
        "Training": "Saving the head.",
        "Comparing": "Drawing the curves.",
    }
    try:
        with show_progress() as bars, contextlib.ExitStack() as wait:

            def progress(task: str, done: int, total: int | None, note: str = "") -> None:
                wait.close()
                chosen.save()  # Work has begun, so nothing in it was refused.
                bars(task, done, total, note)
                if done == total:
                    wait.enter_context(explain_wait(afterwards[task]))

            wait.enter_context(explain_wait("Loading and compiling."))
            yield chosen.config, progress
        chosen.save()  # If there was no work to do.
    except Interrupted as interruption:
        stop("Stopped, with the work so far saved. The same command resumes.", interruption.signal)


def _command(name: str, *arguments: str) -> str:
    """Written the way that this one was started."""
    script = Path(sys.argv[0])
    if script.name == "train.py":
        return shlex.join(["python", str(script.with_name(f"{name}.py")), *arguments])
    is_wrapper = script.suffix == ".py" and script.stem != "__main__"
    if is_wrapper and sys.argv[1:2] in (["train"], ["distill"]):  # It may add a kind of head.
        return shlex.join(["python", str(script), name, *arguments])
    return shlex.join(["specformer", name, *arguments])
