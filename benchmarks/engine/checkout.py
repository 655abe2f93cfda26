"""Running Python on one checkout of this project or another."""

import argparse
import os
import sys
from pathlib import Path

OURS = Path(__file__).parents[2]
# With -P, PYTHONPATH and not the current folder says which checkout is imported.
PYTHON = [sys.executable, "-P"]


def parse_checkout(name: str) -> Path:
    """In any other folder, the installed package would be timed against itself."""
    if not Path(name, "specformer_jax").is_dir():
        raise argparse.ArgumentTypeError(f"{name} has no specformer_jax. Name a checkout's root.")
    return Path(name).resolve()


def environment_for(checkout: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": str(checkout)}
