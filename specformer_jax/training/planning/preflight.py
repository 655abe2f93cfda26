"""What can be said of a run on this machine's devices, before any weights are read."""

from dataclasses import replace

import jax

from specformer_jax.distill.corpus_folder import (
    check_sources,
    corpus_folder,
    corpus_pin,
    is_started,
)
from specformer_jax.distill.recipe import check_usable, manifest_for
from specformer_jax.distill.shards import Manifest, ShardFolder
from specformer_jax.drafters.formats.head import Head
from specformer_jax.drafters.registry import as_overrides
from specformer_jax.errors import SpecformerError
from specformer_jax.models.files import ModelFiles
from specformer_jax.models.loader import ModelSource
from specformer_jax.models.memory import free_bytes
from specformer_jax.models.mesh import make_mesh
from specformer_jax.models.pin import Pin, Revision
from specformer_jax.tokenizer.tokenizer import Tokenizer
from specformer_jax.training.config import TrainConfig
from specformer_jax.training.output.folder import RunFolder
from specformer_jax.training.planning.cost_model import CostModel
from specformer_jax.training.quantization import quantised


def check_without_weights(config: TrainConfig) -> ModelSource:
    """Refuses what the run would, as far as that needs no weights. It writes nothing."""
    check_sources(config)
    folder = RunFolder(config)
    parent = load_parent(config)
    folder.check_unchanged()
    revision = pinned_revision(config, folder)
    commits = revision.commits_for(config.model) if isinstance(revision, Pin) else None
    files = config.model_files(weights=False, pinned=commits)
    model = without_weights(config, files)
    tokenizer = Tokenizer.load(files.folder, config.template_options)
    if parent:  # Whether it is this model's own head is not known.
        replace(parent, base_fingerprint=None).for_model(model, tokenizer)
    _check_corpus(config, model, tokenizer)
    if is_yet_to_distil(config, folder):
        check_pack_length(config, model.config.context)
    return model


def without_weights(config: TrainConfig, files: ModelFiles) -> ModelSource:
    """The model as the run would lay it out."""
    mesh = make_mesh(config.mesh_shape, files.config, jax.devices())
    model = ModelSource.random(config.model, files.config, mesh, config.dtype, files.folder)
    return quantised(model, config)


def check_fits(config: TrainConfig, model: ModelSource, *, trains: bool = True) -> CostModel:
    _check_hosts_fit(model)
    costs = CostModel.of(config, model).with_template(Tokenizer.load(model.folder))
    distills = not is_started(corpus_folder(config))
    costs.check(free_bytes(model.mesh), distills=distills, trains=trains)
    return costs


def is_yet_to_distil(config: TrainConfig, folder: RunFolder) -> bool:
    """If not, the corpus's own sequences tell how long a pack must be."""
    path = corpus_folder(config)
    if folder.has_progress:
        return False
    manifest = Manifest.read(path) if is_started(path) else None
    return manifest is None or ShardFolder(path, manifest).read_ending() is None


def check_pack_length(config: TrainConfig, context: int) -> None:
    """Against the longest sequence that distillation may write."""
    length, longest = config.train.pack_length, min(config.data.max_length, context)
    if length is not None and length < longest:
        raise SpecformerError(
            f"train.pack_length is {length}, and the corpus may get a sequence of {longest} "
            f"tokens. Raise it to {longest}, or lower data.max_length to {length}."
        )


def pinned_revision(config: TrainConfig, folder: RunFolder) -> Revision:
    """A run or a corpus that has begun stays on its commit."""
    pin = folder.pin() or corpus_pin(config)
    return pin.unless(config.revision) if pin else config.revision


def load_parent(config: TrainConfig) -> Head | None:
    """The head in `train.init_from`. Call it first: without it the config lacks its keys."""
    if config.train.init_from is None:
        return None
    parent = Head.load(config.train.init_from)
    ours, theirs = config.head.model_dump(), parent.settings.model_dump(exclude={"max_drafts"})
    if changed := {key: value for key, value in theirs.items() if ours.get(key) != value}:
        raise SpecformerError(
            f"{parent.origin} in train.init_from has another shape. Set {as_overrides(changed)}."
        )
    return parent


def _check_corpus(config: TrainConfig, model: ModelSource, tokenizer: Tokenizer) -> None:
    """The model's weights are taken to be those that wrote it."""
    path = corpus_folder(config)
    if not is_started(path) or (found := Manifest.read(path)) is None:
        return
    wanted = manifest_for(config, model, tokenizer)
    wanted = replace(wanted, model_fingerprint=found.model_fingerprint)
    check_usable(found, wanted, path, is_named=config.data.corpus is not None)


def _check_hosts_fit(model: ModelSource) -> None:
    local, shards = jax.local_device_count(), model.compute.shards
    if jax.process_count() > 1 and (model.mesh.size < jax.device_count() or local % shards):
        raise SpecformerError(
            f"With several hosts the mesh must use all {jax.device_count()} devices, and its model "
            f"axis must divide the {local} of one host. Set only that axis, as in mesh=model=1."
        )
