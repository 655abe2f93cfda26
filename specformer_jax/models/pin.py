"""Resuming on the commit that a job, corpus or run began with, wherever its branch is now."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from specformer_jax.errors import SpecformerError
from specformer_jax.files.hub import cached_snapshots, is_hub_name
from specformer_jax.models.checkpoint import SafetensorsCheckpoint, fit_config
from specformer_jax.models.families.registry import read_model_config
from specformer_jax.models.fingerprint import Fingerprint
from specformer_jax.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Pin:
    """What was recorded of a model, and the revision that it was asked for by."""

    revision: str | None
    # By hub name: the model's, and that of an adapter's base. The first release recorded none.
    commits: Mapping[str, str]
    model_fingerprint: str = ""
    tokenizer_fingerprint: str = ""
    template_options: Mapping[str, object] = field(default_factory=dict)
    # What the user asks for now, which holds for a model that the record does not cover.
    fallback: str | None = None

    def unless(self, revision: str | None) -> "Revision":
        """A user who now names another revision gets that one."""
        is_same = revision in (None, self.revision or "main")
        return replace(self, fallback=revision) if is_same else revision

    def commits_for(self, name: str) -> Mapping[str, str]:
        if self.commits or not is_hub_name(name):
            return self.commits
        same_weights = []
        for folder in cached_snapshots(name):
            with contextlib.suppress(SpecformerError):  # Such as a commit that we cannot run.
                checkpoint = SafetensorsCheckpoint(folder)
                config = fit_config(read_model_config(folder), checkpoint)
                if Fingerprint(checkpoint, config).matches(self.model_fingerprint):
                    same_weights.append(folder)
                    # Many commits change only the chat template.
                    tokenizer = Tokenizer.load(folder, self.template_options)
                    if tokenizer.fingerprint == self.tokenizer_fingerprint:
                        return {name: folder.name}
        return {name: same_weights[0].name} if same_weights else {}


# A branch, tag or commit on the hub, or the record of earlier work. None is the main branch.
Revision = str | Pin | None
