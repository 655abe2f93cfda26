"""The prompts to measure on, in named sets."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from specformer_jax.datasets.containers.folder import find_files
from specformer_jax.datasets.reader import names_files
from specformer_jax.errors import SpecformerError

BUILT_IN = str(Path(__file__).with_name("prompt_sets"))
SUITES = {"paper": ("ultrachat", "mt_bench", "humaneval", "gsm8k", "alpaca", "cnn_dm")}
ULTRACHAT = "hf:HuggingFaceH4/ultrachat_200k:test_sft"

Item = TypeVar("Item")


def find_sets(sources: Iterable[str]) -> dict[str, str]:
    """Each file is a set, named by its stem where that is enough. So is a data set, or a pipe."""
    names: list[str] = []
    for source in sources:
        names += find_files(source) if names_files(source) else [source]
    stems = {Path(name).name.partition(".")[0]: name for name in names}
    return stems if len(stems) == len(set(names)) else {name: name for name in names}


def find_suite(suite: str, sources: Iterable[str]) -> dict[str, str]:
    """The suite's sets, from among the files of `sources`."""
    if suite not in SUITES:
        raise SpecformerError(f"There is no suite {suite!r}. Use {' or '.join(SUITES)}.")
    # The hub's name for UltraChat goes on with its size and split.
    found = {name.partition("_200k")[0]: source for name, source in find_sets(sources).items()}
    if missing := [name for name in SUITES[suite] if name not in found]:
        raise SpecformerError(
            f"The suite {suite} lacks {', '.join(missing)}. `specformer fetch-prompts` writes five "
            f"to eval/. Give --input eval/ --input {ULTRACHAT}, or leave --suite out."
        )
    return {name: found[name] for name in SUITES[suite]}


def mix(sets: Iterable[Sequence[Item]]) -> list[Item]:
    """One from each set in turn, so that any stretch of the result is a fair sample."""
    return [item for items in itertools.zip_longest(*sets) for item in items if item is not None]
