"""`specformer train` and `specformer distill`."""

import contextlib
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from specformer_jax.cli.accelerators import warn_of_idle_accelerator
from specformer_jax.cli.failures import stop
from specformer_jax.cli.flags import flag
from specformer_jax.cli.terminal import count, say
from specformer_jax.progress import Progress

if TYPE_CHECKING:
    from specformer_jax.training.config import TrainConfig

ConfigFile = Annotated[str | None, flag("FILE", "A YAML config, such as configs/quickstart.yaml.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes to it, such as train.steps=100."),
]


def train(config: ConfigFile = None, overrides: Overrides = None) -> None:
    """Go from prompts to a trained head. Run again, it resumes."""
    with _resumable_run(config, overrides) as (settings, progress):
        from specformer_jax.training import run

        result = run.train(settings, progress)
    score = result.tokens_per_step
    validation = "" if score is None else f": {score:.2f} tokens a step on validation prompts"
    say(f"Trained {result.head} for {count(result.steps, 'step')}{validation}. Try it:")
    flags = [
        "--head",
        result.head,
        *(["--revision", settings.revision] if settings.revision else []),
    ]
    print(_command("decode", *flags, "--prompt", "Why is the sky blue?", "--compare"))


def distill(config: ConfigFile = None, overrides: Overrides = None) -> None:
    """Only write the corpus: the model's own answers, which many heads can share."""
    with _resumable_run(config, overrides) as (settings, progress):
        from specformer_jax.training import run

        run.distill(settings, progress)
    say("The corpus is ready. Train a head on it:")
    print(_command("train", *(["--config", config] if config else []), *(overrides or ())))


@contextlib.contextmanager
def _resumable_run(
    config: str | None, overrides: list[str] | None
) -> Iterator[tuple["TrainConfig", Progress]]:
    from specformer_jax.cli.progress import show_progress
    from specformer_jax.training.config import load_train_config

    settings = load_train_config(config, overrides or ())
    warn_of_idle_accelerator()
    from specformer_jax.training.run import Interrupted

    try:
        with show_progress() as progress:
            yield settings, progress
    except Interrupted as interruption:
        stop("Stopped, with the work so far saved. The same command resumes.", interruption.signal)


def _command(name: str, *arguments: str) -> str:
    """Spelled the way that this one was started."""
    script = Path(sys.argv[0])
    if script.name == "train.py":
        return shlex.join(["python", str(script.with_name(f"{name}.py")), *arguments])
    return shlex.join(["specformer", name, *arguments])
