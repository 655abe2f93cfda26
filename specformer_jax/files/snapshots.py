"""Snapshots of the hub's repositories: the latest when online, and the cached one when not."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from specformer_jax.errors import SpecformerError
from specformer_jax.files.gguf_names import list_tags
from specformer_jax.files.hub_errors import explain_hub_failure
from specformer_jax.progress import download_bar

log = logging.getLogger(__name__)

# Sub-folders and Mistral's `consolidated` files hold the same weights in other layouts. Only
# chat templates, such as the one for tools, are wanted from a sub-folder.
IGNORED_FILES = ["*/*.json", "*/*.safetensors", "*/*.txt", "*/*.model", "*/*.tiktoken"]
IGNORED_FILES += ["consolidated*"]
# How long a cached model waits for the hub, and how long a silent hub is then left alone.
PATIENCE_SECONDS, SILENCE_SECONDS = 3.0, 60.0
_COMMIT = re.compile(r"[0-9a-f]{40}")

_silent_until: dict[str, float] = {}  # By the hub's address.


@dataclass(frozen=True)
class Repository:
    """A snapshot is a folder in the hub's cache, named after its commit."""

    name: str
    what: str
    patterns: Sequence[str]
    weights: bool
    # What a snapshot lacks, as the end of a sentence about it.
    find_fault: Callable[[Path], str | None]

    def latest(self, revision: str | None) -> Path:
        cached = self.cached(revision)
        if cached is None:
            return self._first_download(revision)
        commit = self._ask_hub(revision)
        if commit is None or (commit == cached.name and self._listing(commit)):
            return cached
        try:
            # The cache's branch moves last, so that a failure leaves the old snapshot in use.
            folder = self._download(commit)
            return self._download(revision) if self.weights else folder
        except SpecformerError as error:
            log.warning("%s Using the cached commit %s.", error, cached.name)
            return cached

    def cached(self, revision: str | None) -> Path | None:
        """A complete snapshot, found without the network."""
        from huggingface_hub import errors

        try:
            folder = self._snapshot(revision, local_files_only=True)
        except (errors.HFValidationError, OSError):
            return None
        return None if self.find_fault(folder) else folder

    def all_cached(self) -> list[Path]:
        """Every complete snapshot, the oldest first."""
        from huggingface_hub import errors, scan_cache_dir

        try:
            repositories = scan_cache_dir().repos
        except errors.CacheNotFound:
            return []
        revisions = sorted(
            (revision.last_modified, revision.commit_hash)
            for repository in repositories
            if (repository.repo_type, repository.repo_id) == ("model", self.name)
            for revision in repository.revisions
        )
        return [folder for _, commit in revisions if (folder := self.cached(commit))]

    def files(self, snapshot: Path) -> frozenset[str]:
        """All that the commit has, downloaded or not."""
        return self._listing(snapshot.name) or frozenset(file.name for file in snapshot.iterdir())

    def _listing(self, commit: str) -> frozenset[str]:
        """Empty if an older client made the snapshot, which then may lack files."""
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            return frozenset(file.path for file in get_cached_repo_tree(self.name, revision=commit))
        except errors.CachedRepoTreeNotFoundError:
            return frozenset()

    def _ask_hub(self, revision: str | None) -> str | None:
        """The commit that a branch or tag is at. None if the hub does not say so at once.

        The client's own look-up has no deadline, and moves the cache's branch before it downloads.
        """
        from huggingface_hub import HfApi, constants

        hub = HfApi()
        is_silent = time.monotonic() < _silent_until.get(hub.endpoint, 0)
        if constants.HF_HUB_OFFLINE or is_silent or _COMMIT.fullmatch(revision or ""):
            return None
        try:
            return _in_time(
                lambda: hub.model_info(self.name, revision=revision, timeout=SILENCE_SECONDS).sha
            )
        except TimeoutError:
            _silent_until[hub.endpoint] = time.monotonic() + SILENCE_SECONDS
            return None

    def _first_download(self, revision: str | None) -> Path:
        from huggingface_hub import errors

        try:
            return self._download(revision)
        except SpecformerError as error:
            if isinstance(error.__cause__, errors.IncompleteSnapshotError):
                raise SpecformerError(
                    f"The {self.what} {self.name} is only partly downloaded. {error}"
                ) from error
            raise

    def _download(self, revision: str | None) -> Path:
        with explain_hub_failure(self.name, self.what, revision):
            folder = self._snapshot(revision, local_files_only=False)
        if fault := self.find_fault(folder):
            if self.what == "model" and (tags := list_tags(self._listing(folder.name))):
                raise SpecformerError(
                    f"The model {self.name} {fault}. Name one of its GGUF files, as in "
                    f"{self.name}:{tags[0]}. It has {', '.join(tags)}."
                )
            raise SpecformerError(
                f"The {self.what} {self.name} {fault}. If the hub has more of it, delete "
                f"{folder.parents[1]} and run again with the network on."
            )
        return folder

    def _snapshot(self, revision: str | None, *, local_files_only: bool) -> Path:
        from huggingface_hub import snapshot_download

        folder = snapshot_download(
            self.name,
            revision=revision,
            allow_patterns=list(self.patterns),
            ignore_patterns=IGNORED_FILES,
            local_files_only=local_files_only,
            tqdm_class=download_bar.get(),
        )
        return Path(folder)


def _in_time(request: Callable[[], str | None]) -> str | None:
    """None if it fails. It runs in a thread, since the client's timeout does not cover DNS."""
    answers = []

    def ask() -> None:
        with contextlib.suppress(Exception):  # Whatever the cause, the cache serves.
            answers.append(request())

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    if thread.is_alive():
        raise TimeoutError
    return answers[0] if answers else None
