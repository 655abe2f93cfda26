"""The `specformer` command. All printing happens in this package.

Commands import JAX and other heavy libraries only when they run, so that `--help` is instant.
"""

import sys
from collections.abc import Sequence

# Before the commands are imported: they need POSIX's locks and signals.
if sys.platform == "win32":
    sys.exit("Error: specformer runs on Linux and macOS. On Windows, install it under WSL 2.")

import typer

from specformer_jax.cli import app
from specformer_jax.cli.failures import explain_failures
from specformer_jax.errors import naming_flags

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        # The top-level help is printed before any command's own guard.
        with explain_failures(), naming_flags():
            app.main(arguments)
    except typer.Exit as ending:
        raise SystemExit(ending.exit_code) from None
