"""`run.json`: what a run's checkpoints and head were made with."""

from dataclasses import dataclass
from typing import Any

from specformer_jax.files.versioned import Format, Values


@dataclass(frozen=True)
class RunRecord:
    # Its digest.
    corpus: str
    # Of the hub's repositories.
    commits: dict[str, str]
    # By their dotted keys.
    settings: dict[str, Any]


def _upgrade(values: Values, version: int) -> Values:
    """Adds what the first release implied and did not record."""
    implied: Values = {"quantization": None}
    if values["settings"].get("head.kind") == "eagle3":
        implied["head.centred"] = True
    return {"commits": {}, **values, "settings": implied | values["settings"]}


RUN_FORMAT = Format(RunRecord, 1, _upgrade, remedy="Copy it again, or set another output_dir.")
