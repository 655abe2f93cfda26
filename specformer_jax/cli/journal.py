"""The hidden journal beside an output file, and what it says of the job's start.

Its first line holds the job's settings. Each finished row adds a digest of the input up to it, and
the row itself if it has to wait for a slower one.
"""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from specformer_jax.cli.flags import ModelFlags
from specformer_jax.files.storage import explain_failure
from specformer_jax.sampling.params import Sampling

if TYPE_CHECKING:
    from specformer_jax.engine.engine import Engine
    from specformer_jax.models.pin import Revision

FORMAT_VERSION = 1
# What a journal means by not naming these flags, as none of the first release does.
IMPLIED = {
    "--frequency-penalty": 0.0,
    "--presence-penalty": 0.0,
    "--logprobs": None,
    "--json-schema": None,
    "--logit-bias": {},
    "--min-tokens": 0,
    "--ignore-eos": False,
}


def journal_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.resume")


def whole_lines(path: Path) -> Iterator[bytes]:
    with explain_failure("read", path):
        if path.exists():
            with path.open("rb") as file:
                yield from (line for line in file if line.endswith(b"\n"))


def holds_answers(path: Path) -> bool:
    """An empty file has nothing to lose, unless finished rows wait in its journal."""
    if not path.exists():
        return False
    return path.stat().st_size > 0 or any(itertools.islice(whole_lines(journal_of(path)), 1, 2))


def job_settings(engine: "Engine", sampling: Sampling) -> dict[str, Any]:
    """All that decides the answers, by the names that the user knows, as JSON reads it back."""
    settings = {
        "format_version": FORMAT_VERSION,
        "the model": engine.model.fingerprint,
        "the chat template": engine.tokenizer.fingerprint,
        "--dtype": str(engine.model.compute.precision),
        **{f"--{name.replace('_', '-')}": value for name, value in vars(sampling).items()},
    }
    if sampling.json_schema is not None:  # The order of its keys shapes the answers too.
        schema = json.dumps(sampling.json_schema).encode()
        settings["--json-schema"] = hashlib.sha256(schema).hexdigest()[:16]
    named = {name: x for name, x in settings.items() if (name, x) not in IMPLIED.items()}
    return json.loads(json.dumps(named))


def job_notes(engine: "Engine", uses_line_settings: bool) -> dict[str, object]:
    """Recorded for `JobStart`, and not compared: another commit may hold the same model."""
    notes: dict[str, object] = {}
    if engine.model.commits:
        notes |= {"revision": engine.model.revision, "commits": engine.model.commits}
    if engine.tokenizer.date:
        notes["date"] = engine.tokenizer.date.isoformat()
    if uses_line_settings:
        notes["line_settings"] = True
    return notes


@dataclass(frozen=True)
class JobStart:
    """What a job must keep when it resumes. Damage is left for `AnswerFile.start` to refuse."""

    date: datetime
    # Empty for a new job, or a lost journal.
    header: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path | None) -> Self:
        """`path` is the output that is resumed, if any."""
        if path is None or not holds_answers(path):
            return cls(datetime.now())
        journal = journal_of(path)
        header: dict[str, Any] = {}
        # The first release recorded no date, so its last write stands in.
        date = datetime.fromtimestamp((journal if journal.exists() else path).stat().st_mtime)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            header |= json.loads(next(whole_lines(journal), b""))
            date = datetime.fromisoformat(header["date"])
        return cls(date, header)

    @property
    def uses_line_settings(self) -> bool:
        """Whether a batch line may set its own sampling. In the first release it could not."""
        return not self.header or "line_settings" in self.header

    def pin(self, flags: ModelFlags) -> "Revision":
        """The hub's commits that the answers so far came from."""
        try:
            fingerprints = self.header["the model"], self.header["the chat template"]
            commits = dict(self.header.get("commits", {}))
        except (ValueError, LookupError, TypeError):
            return None
        from specformer_jax.files.hub import is_hub_name
        from specformer_jax.models.pin import Pin

        pin = Pin(self.header.get("revision"), commits, *fingerprints, flags.template_options)
        uses_hub = commits or flags.model is None or is_hub_name(flags.model)
        return pin.unless(flags.revision) if uses_hub else None
