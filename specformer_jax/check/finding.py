"""What one part of the check found."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

Verdict = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    summary: str
    # For the report. All values are measured, unless their names say otherwise.
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, faults: Iterable[str], summary: str, **details: Any) -> Self:
        """It fails if there are `faults`, which then take the summary's place."""
        found = "\n".join(faults)
        return cls("failed" if found else "passed", found or summary, details)
