"""From a config to a head. Run again, it resumes."""

import contextlib
import gc
import logging
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax

from specformer_jax.distill.corpus import Corpus
from specformer_jax.distill.corpus_folder import (
    check_sources,
    corpus_folder,
    ensure_corpus,
)
from specformer_jax.drafters.formats.head import Head
from specformer_jax.drafters.registry import WHOLE_VOCABULARY_KINDS
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import as_path, write_atomically
from specformer_jax.models.loader import ModelSource, TargetModel, choose_compute, public_name
from specformer_jax.models.mesh import DATA, MODEL, make_mesh
from specformer_jax.platform.machine import remember_compilations
from specformer_jax.progress import Progress, no_progress
from specformer_jax.tokenizer.tokenizer import Tokenizer
from specformer_jax.training.batch_source import BatchSource, records_states
from specformer_jax.training.config import TrainConfig
from specformer_jax.training.evaluation.comparison import Comparison, compare
from specformer_jax.training.evaluation.validation import Validation, validation_requests
from specformer_jax.training.hosts import failing_together, join_other_hosts, largest_of_all_hosts
from specformer_jax.training.interrupts import Interrupts
from specformer_jax.training.loop import Loop
from specformer_jax.training.output.card import head_card, save_card
from specformer_jax.training.output.checkpoints import Checkpoints
from specformer_jax.training.output.folder import RunFolder
from specformer_jax.training.output.privacy import keep_prompts_private
from specformer_jax.training.planning.growth import Growth, save_growth
from specformer_jax.training.planning.plan import comparison_seconds
from specformer_jax.training.planning.preflight import (
    check_fits,
    check_pack_length,
    is_yet_to_distil,
    load_parent,
    pinned_revision,
)
from specformer_jax.training.quantization import quantised
from specformer_jax.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    head: str
    steps: int
    # None without validation answers.
    validation: Validation | None = None
    # None also where it was skipped, or failed.
    comparison: Comparison | None = None
    # Only the first host has these two. `metrics` are the lines of metrics.jsonl.
    metrics: Sequence[Mapping[str, Any]] = ()
    growth: Growth | None = None


class _KeptModel(ModelSource):
    """Distillation, the teacher and the comparison share one copy of its weights."""

    @cached_property
    def _loaded(self) -> TargetModel:
        return super().load()

    def load(self) -> TargetModel:
        return self._loaded


def distill(config: TrainConfig, progress: Progress = no_progress) -> Corpus:
    with _started(config) as (folder, _):
        model = _open_model(config, folder, trains=False)
        return _useful_corpus(config, model, progress)


def train(config: TrainConfig, progress: Progress = no_progress) -> TrainResult:
    with _started(config) as (folder, interrupts):
        parent = load_parent(config)
        folder.check_unchanged()
        model = _open_model(config, folder, trains=True)
        began, tokenizer = time.perf_counter(), Tokenizer.load(model.folder)
        if parent:
            parent = parent.for_model(model, tokenizer)
        if config.head.kind in WHOLE_VOCABULARY_KINDS and config.head.vocabulary:
            log.info("This head will not export: other engines need head.vocabulary=null.")
        corpus = _useful_corpus(config, model, progress)
        gc.collect()  # The devices must be rid of that engine before the head comes.
        folder.check_unchanged(corpus.digest)
        requests = validation_requests(corpus, model.config, tokenizer, config.data.temperature)
        trainer = Trainer(config, model.load(), corpus, parent)

        folder.check_claim()
        checkpoints, steps = Checkpoints(folder.checkpoints), trainer.steps
        if (start := checkpoints.latest_step) is None:
            start, state = 0, trainer.initial_state()
        else:
            log.info("Resuming from step %d of %d.", start, steps)
            state = checkpoints.restore(start, trainer.state_layout)
        with failing_together():
            folder.begin(corpus.digest, model.commits, start)
        interrupts.deferred = True
        loop = Loop(config.train, trainer, requests, folder, checkpoints, interrupts, progress)
        state, validation = loop.run(state, start)
        _save(trainer.head(state), folder)
        interrupts.deferred = False

        del loop, trainer, state  # The engines need their memory.
        comparison, growth, metrics = None, None, folder.metrics.lines
        seconds = _seconds_to_compare(config, time.perf_counter() - began, metrics)
        if requests and seconds:
            with _sparing_the_head("compare it with the model's default drafter"):
                model = _as_decode_opens_it(model)
                gc.collect()
                head = Head.load(folder.head)
                comparison = compare(model, tokenizer, head, parent, requests, seconds, progress)
        with failing_together():  # No host may leave long before another.
            if folder.writes:
                with _sparing_the_head("write its model card"):
                    size = corpus.train.answer_tokens
                    card = head_card(config, model, size, steps, validation, comparison)
                    save_card(folder.head / "README.md", card, has_speed=comparison is not None)
                with _sparing_the_head("write the config that trains on"):
                    growth = save_growth(config, corpus, model.fingerprint)
        return TrainResult(str(folder.head), steps, validation, comparison, metrics, growth)


def save_curves(config: TrainConfig, result: TrainResult) -> str | None:
    """Returns the plot's path, if this host has the metrics for one."""
    if not result.metrics:
        return None
    from specformer_jax.training.output.curves import as_png, draw_curves  # Slow to import.

    title = f"A {config.head.kind} head for {public_name(config.model)}"
    figure = draw_curves(title, result.metrics, result.comparison)
    write_atomically(file := as_path(config.output_dir) / "curves.png", as_png(figure))
    return str(file)


def _useful_corpus(config: TrainConfig, model: ModelSource, progress: Progress) -> Corpus:
    keep_prompts_private(config)
    recording = BatchSource.of(config, model).recording() if records_states(config, model) else None
    corpus = ensure_corpus(config, _on_this_host(model), progress, recording)
    is_answer = corpus.train.is_answer
    if not (is_answer[:-1] & is_answer[1:]).any():
        raise SpecformerError(
            f"The corpus in {corpus_folder(config)} has nothing to learn from: every answer is one "
            "token, and a head drafts from the second on. Delete it, then raise "
            "data.max_new_tokens or data.max_length, or give prompts that get longer answers."
        )
    return corpus


def _save(head: Head, folder: RunFolder) -> None:
    with failing_together():
        if folder.writes:
            head.save(folder.head)


def _seconds_to_compare(
    config: TrainConfig, elapsed: float, metrics: Sequence[Mapping[str, Any]]
) -> float:
    """The same on every host."""
    if metrics:  # A resumed run has worked for longer than this attempt.
        pace = statistics.median(line["step_seconds"] for line in metrics)
        elapsed = max(elapsed, pace * metrics[-1]["step"])
    return comparison_seconds(config, largest_of_all_hosts(round(elapsed)))


@contextlib.contextmanager
def _sparing_the_head(action: str) -> Iterator[None]:
    """Whatever goes wrong once the head is saved, such as memory or the network, fails no run."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        log.warning("Warning: the head is saved, but the run could not %s. %s", action, cause)


def _as_decode_opens_it(model: ModelSource) -> ModelSource:
    """One copy on this host, in the default type. It keeps its weights if it can."""
    mesh = make_mesh({DATA: 1, MODEL: model.mesh.shape[MODEL]}, model.config)
    compute = choose_compute(model.config, mesh)
    if (mesh, compute, False) == (model.mesh, model.compute, model.in_int8):
        return model
    return replace(model, mesh=mesh, compute=compute, in_int8=False)


@contextlib.contextmanager
def _started(config: TrainConfig) -> Iterator[tuple[RunFolder, Interrupts]]:
    join_other_hosts()
    remember_compilations()
    folder = RunFolder(config)
    with Interrupts().handled() as interrupts:
        with failing_together():
            check_sources(config)
        with folder.claimed():
            yield folder, interrupts


def _open_model(config: TrainConfig, folder: RunFolder, *, trains: bool) -> ModelSource:
    with failing_together():
        revision = pinned_revision(config, folder)
        model = ModelSource.open(
            config.model,
            config.dtype,
            config.mesh_shape,
            jax.devices(),
            revision,
            tokenizer=config.tokenizer,
            quantization=config.rounding,
        )
        model = quantised(model, config)
        check_fits(config, model, trains=trains)
        if trains and is_yet_to_distil(config, folder):
            check_pack_length(config, model.config.context)
    log.info("Running %s on %s.", model.name, model.describe_devices())
    if trains and (idle := -config.train.batch_size % model.mesh.size):
        log.warning(
            "Devices that will wait for the others: %d. Make train.batch_size a multiple of %d.",
            idle,
            model.mesh.size,
        )
    return _KeptModel(**vars(model))


def _on_this_host(model: ModelSource) -> ModelSource:
    """Hosts generate apart from one another, each with a whole copy of the model."""
    if jax.process_count() == 1:
        return model
    return replace(model, mesh=make_mesh({MODEL: model.mesh.shape[MODEL]}, model.config))
