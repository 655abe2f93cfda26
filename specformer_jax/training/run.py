"""From a config to a head. Run again, it resumes."""

import contextlib
import gc
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from specformer_jax.distill.corpus import Corpus
from specformer_jax.distill.corpus_folder import (
    check_sources,
    corpus_folder,
    ensure_corpus,
)
from specformer_jax.drafters.registry import WHOLE_VOCABULARY_KINDS
from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import as_path, write_atomically
from specformer_jax.models.loader import ModelSource
from specformer_jax.models.mesh import MODEL, make_mesh
from specformer_jax.platform.machine import remember_compilations
from specformer_jax.progress import Progress, no_progress
from specformer_jax.tokenizer.tokenizer import Tokenizer
from specformer_jax.training.acceptance import replay_lookup
from specformer_jax.training.batch_source import BatchSource, records_states
from specformer_jax.training.config import TrainConfig
from specformer_jax.training.hosts import failing_together, join_other_hosts
from specformer_jax.training.interrupts import Interrupted, Interrupts
from specformer_jax.training.output.checkpoints import Checkpoints
from specformer_jax.training.output.folder import RunFolder
from specformer_jax.training.planning.preflight import (
    check_fits,
    check_pack_length,
    is_yet_to_distil,
    load_parent,
    pinned_revision,
)
from specformer_jax.training.quantization import quantised
from specformer_jax.training.step import TrainState
from specformer_jax.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    head: str
    steps: int
    # On the validation prompts, if there are any.
    tokens_per_step: float | None
    lookup_tokens_per_step: float | None = None
    # The lines of metrics.jsonl. Only the first host has them.
    metrics: Sequence[Mapping[str, Any]] = ()


def distill(config: TrainConfig, progress: Progress = no_progress) -> Corpus:
    with _started(config) as (folder, _):
        model = _open_model(config, folder, trains=False)
        return _useful_corpus(config, model, progress)


def train(config: TrainConfig, progress: Progress = no_progress) -> TrainResult:
    with _started(config) as (folder, interrupts):
        parent = load_parent(config)
        folder.check_unchanged()
        model = _open_model(config, folder, trains=True)
        if parent:
            parent = parent.for_model(model, Tokenizer.load(model.folder))
        if config.head.kind in WHOLE_VOCABULARY_KINDS and config.head.vocabulary:
            log.info("This head will not export: other engines need head.vocabulary=null.")
        corpus = _useful_corpus(config, model, progress)
        gc.collect()  # The devices must be rid of that engine before the head comes.
        folder.check_unchanged(corpus.digest)
        trainer = Trainer(config, model.load(), corpus, parent)

        folder.check_claim()
        checkpoints = Checkpoints(folder.checkpoints)
        if (start := checkpoints.latest_step) is None:
            start, state = 0, trainer.initial_state()
        else:
            log.info("Resuming from step %d of %d.", start, trainer.steps)
            state = checkpoints.restore(start, trainer.state_layout)
        with failing_together():
            folder.begin(corpus.digest, model.commits, start)
        interrupts.deferred = True
        state = _Loop(config, trainer, folder, checkpoints, interrupts, progress).run(state, start)

        head = trainer.head(state)
        with failing_together():
            if folder.writes:
                head.save(folder.head)
        score = trainer.validate(state).tokens_per_step or None
        lookup = _compare_with_lookup(score, corpus, config.head.depth)
        return TrainResult(str(folder.head), trainer.steps, score, lookup, folder.metrics.lines)


def save_curves(config: TrainConfig, result: TrainResult) -> str | None:
    """Returns the plot's path, if this host has the metrics for one."""
    if not result.metrics:
        return None
    from specformer_jax.training.output.curves import as_png, draw_curves  # Slow to import.

    title = f"A {config.head.kind} head for {config.model}"
    figure = draw_curves(title, result.metrics, result.lookup_tokens_per_step)
    write_atomically(file := as_path(config.output_dir) / "curves.png", as_png(figure))
    return str(file)


def _useful_corpus(config: TrainConfig, model: ModelSource, progress: Progress) -> Corpus:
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


def _compare_with_lookup(score: float | None, corpus: Corpus, depth: int) -> float | None:
    """Returns lookup's tokens a step."""
    if score is None:
        log.warning("Warning: the head is untested, for want of validation answers.")
        return None
    if score <= (lookup := replay_lookup(corpus.validation, depth).tokens_per_step):
        log.warning(
            "Warning: this head is no better than --head lookup, which needs no training. "
            "Raise data.answer_tokens or train.steps, in a new output_dir."
        )
    return lookup


@dataclass(frozen=True)
class _Loop:
    config: TrainConfig
    trainer: Trainer
    folder: RunFolder
    checkpoints: Checkpoints
    interrupts: Interrupts
    progress: Progress

    def run(self, state: TrainState, start: int) -> TrainState:
        train, steps, note = self.config.train, self.trainer.steps, ""
        for step in range(start + 1, steps + 1):
            began = time.perf_counter()
            state, metrics = self.trainer.step(state, step - 1)
            if not metrics.finite:
                self.folder.metrics.flush()
                raise SpecformerError(
                    f"The loss or the weights stopped being finite at step {step}, and were not "
                    "saved. Lower train.learning_rate, and set another output_dir."
                )
            line: dict[str, object] = {
                "step": step,
                "loss": float(metrics.loss),
                "gradient_norm": float(metrics.gradient_norm),
                "step_seconds": round(time.perf_counter() - began, 3),
            }
            validates = step % train.validate_every == 0 or step == steps
            if validates and (stats := self.trainer.validate(state)).steps:
                line["tokens_per_step"] = stats.tokens_per_step
                line["acceptance_by_position"] = stats.acceptance_by_position
                note = f", {stats.tokens_per_step:.2f} tokens a step"
            if validates or step % train.log_every == 0:
                self.folder.log(line)
            # Not before the first step, whose compilation says nothing of the pace.
            self.progress("Training", step, steps, f"loss {metrics.loss:.3f}{note}")

            signal = self.interrupts.agreed()
            if signal or step % train.checkpoint_every == 0 or step == steps:
                self.folder.check_claim()
                self.folder.metrics.flush()  # A resumed run does not write these lines again.
                self.checkpoints.save(step, state)
            if signal:
                raise Interrupted(signal)
        return state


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
    return model


def _on_this_host(model: ModelSource) -> ModelSource:
    """Hosts generate apart from one another, each with a whole copy of the model."""
    if jax.process_count() == 1:
        return model
    return replace(model, mesh=make_mesh({MODEL: model.mesh.shape[MODEL]}, model.config))
