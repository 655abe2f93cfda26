"""A config's corpus: found in its folder, checked against the recipe, and completed."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import filelock
import jax
from jax.experimental import multihost_utils

from specformer_jax.distill.config import SELF, DistillConfig
from specformer_jax.distill.corpus import Corpus
from specformer_jax.distill.corpus_builder import CorpusBuilder, ShardReader, cannot_extend
from specformer_jax.distill.recipe import check_usable, manifest_for
from specformer_jax.distill.recording import Recording
from specformer_jax.distill.shard_maker import ShardMaker
from specformer_jax.distill.shards import Manifest, ShardFolder
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import as_path, explain_failure, is_remote
from specformer_jax.models.loader import ModelSource
from specformer_jax.models.pin import Pin
from specformer_jax.progress import Progress
from specformer_jax.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def corpus_folder(config: DistillConfig) -> str:
    return str(as_path(config.data.corpus or as_path(config.output_dir) / "corpus"))


def check_sources(config: DistillConfig) -> None:
    """Raises what can be known before the model loads. A corpus that is there needs no sources."""
    if is_started(corpus_folder(config)):
        return
    _check_has_end(config)
    for source in config.data.sources:
        if source.path != SELF:
            source.check(skip_bad=config.data.skip_bad)


def corpus_pin(config: DistillConfig) -> Pin | None:
    """The model that wrote the config's corpus, once that has begun."""
    path = corpus_folder(config)
    if not is_started(path) or (found := Manifest.read(path)) is None:
        return None
    fingerprints = found.model_fingerprint, found.tokenizer_fingerprint
    return Pin(found.revision, found.commits, *fingerprints, config.template_options)


def ensure_corpus(
    config: DistillConfig,
    model: ModelSource,
    progress: Progress,
    recording: Recording | None = None,
) -> Corpus:
    """Reads the config's corpus, after making what it lacks. Every host gets the same."""
    data, path = config.data, corpus_folder(config)
    tokenizer = Tokenizer.load(model.folder, config.template_options)
    wanted = manifest_for(config, model, tokenizer)
    folder = _open(config, wanted)
    stored = folder.manifest.model_fingerprint
    if model.has_fingerprint(stored):  # An earlier release's has another value.
        wanted = replace(wanted, model_fingerprint=stored)
    changes = check_usable(folder.manifest, wanted, path, is_named=data.corpus is not None)

    reader = ShardReader(folder, data.answer_tokens)
    if not reader.read_finished(can_grow=not (changes or data.is_endless)):
        if changes:
            raise SpecformerError(
                f"The corpus in {path} is unfinished or too small, at {reader.answer_tokens:,} "
                f"answer tokens, and other settings cannot extend it: {changes}. Restore them, "
                "set data.answer_tokens to what it holds, or set data.corpus to a new folder."
            )
        if cause := model.why_answers_differ(stored):
            raise cannot_extend(reader, cause)
        _check_has_end(config)
        tokenizer.date = folder.began() if tokenizer.prints_date else None
        # An older manifest gets today's fingerprint with its next shard.
        date = tokenizer.date.isoformat() if tokenizer.date else None
        folder.manifest = replace(folder.manifest, model_fingerprint=model.fingerprint, date=date)
        with (
            _sole_writer(path),
            contextlib.closing(ShardMaker(model, tokenizer, data, config.seed, recording)) as maker,
        ):
            CorpusBuilder(config, reader, maker, progress).run()

    if not reader.answer_tokens:
        raise SpecformerError(
            f"The corpus in {path} has nothing to learn from: every training prompt was bad, too "
            "long or a repeat. Delete it, then raise data.max_length or give other data.sources."
        )
    if changes:
        log.info("Using the corpus in %s as it was made: %s.", path, changes)
    if data.answer_tokens and not reader.has_enough:
        log.warning("The prompts ran out at %s answer tokens.", f"{reader.answer_tokens:,}")
    return reader.build()


def is_started(path: str) -> bool:
    manifest = Manifest.read(path)
    return manifest is not None and ShardFolder(path, manifest).has(1)


def _open(config: DistillConfig, wanted: Manifest) -> ShardFolder:
    """A folder with no training shard yet is free for any recipe."""
    path = corpus_folder(config)
    if jax.process_index() == 0 and not is_started(path):
        _check_has_end(config)
        with _sole_writer(path):
            _keeping_date(wanted, path).write(path)
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("the corpus has a manifest")
    if (manifest := Manifest.read(path)) is None:
        raise SpecformerError(
            f"This host cannot see the corpus in {path}. Set output_dir and data.corpus to a "
            "folder that all hosts share, such as one on gs://."
        )
    return ShardFolder(path, manifest)


def _keeping_date(wanted: Manifest, path: str) -> Manifest:
    """The validation shard of this recipe may be there from an earlier day."""
    found = Manifest.read(path)
    if wanted.date is None or found is None or found.tag != wanted.tag:
        return wanted
    return replace(wanted, date=ShardFolder(path, found).began().isoformat())


@contextlib.contextmanager
def _sole_writer(path: str) -> Iterator[None]:
    """The first host holds the lock for all. Readers need none: shards never change."""
    with contextlib.ExitStack() as stack:
        if jax.process_index() == 0 and not is_remote(path):
            with explain_failure("write", path):
                try:
                    stack.enter_context(filelock.FileLock(Path(path) / ".lock", timeout=0))
                except filelock.Timeout:
                    raise SpecformerError(
                        f"Another run is making the corpus in {path}. Wait for it, or set "
                        "data.answer_tokens to no more than it has made."
                    ) from None
        yield


def _check_has_end(config: DistillConfig) -> None:
    if config.data.answer_tokens is None and config.data.is_endless:
        raise SpecformerError(
            f"There is no finished corpus in {corpus_folder(config)}, and the model's own prompts "
            "never run out. Set data.answer_tokens, data.sources, or data.corpus to a finished one."
        )
