"""The table of commands."""

import gc
import importlib.metadata
import io
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from specformer_jax.cli.bench import bench
from specformer_jax.cli.chat import chat
from specformer_jax.cli.check import check
from specformer_jax.cli.decode import decode
from specformer_jax.cli.export import export
from specformer_jax.cli.failures import explain_failures
from specformer_jax.cli.fetch_prompts import fetch_prompts
from specformer_jax.cli.serve import serve
from specformer_jax.cli.submit import app as submit
from specformer_jax.cli.terminal import show_notices
from specformer_jax.cli.train import distill, train


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with show_notices(), explain_failures():
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Commands,
    help="Lossless speculative decoding in JAX.",
    no_args_is_help=True,
    add_completion=False,
    # Usage errors quote what the user typed, which must not be read as markup.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (chat, decode, serve, bench, train, distill, export, fetch_prompts, check):
    app.command()(command)
app.add_typer(submit, name="submit")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"specformer-jax {importlib.metadata.version('specformer-jax')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    # Importing and tracing make millions of lasting objects, which the default sifts too often.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # As stderr does with what it cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(arguments, prog_name="specformer")
