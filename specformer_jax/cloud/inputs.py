"""A training config for the slice: checked here, and with its local files moved along."""

import hashlib
import logging
import re
from pathlib import Path

from specformer_jax.cloud.bundle import Bundle
from specformer_jax.cloud.job import Job
from specformer_jax.cloud.shapes import Shape
from specformer_jax.datasets.containers.file import SUFFIXES, format_suffix
from specformer_jax.datasets.containers.folder import find_files
from specformer_jax.datasets.sources import Source
from specformer_jax.distill.config import SELF, DataSettings
from specformer_jax.distill.shards import Manifest, ShardFolder
from specformer_jax.errors import SpecformerError
from specformer_jax.files.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CHAT_TEMPLATES
from specformer_jax.files.hub import fetch_folder, is_hub_name
from specformer_jax.files.storage import as_path, explain_failure, is_remote
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.files import fetch_model
from specformer_jax.models.mesh import MODEL, make_mesh
from specformer_jax.training.config import TrainConfig

logger = logging.getLogger(__name__)

# The rest of a model's or a corpus's folder is never read, and may be large or private.
_READ_SUFFIXES = (".json", ".jinja", ".model", ".safetensors", ".tiktoken", ".txt")


def check_config(config: TrainConfig, job: Job) -> None:
    """Refuses what would fail only once the slice is up."""
    if config.quantization:
        raise SpecformerError(
            f"quantization={config.quantization} runs on a CPU only. Set quantization=null."
        )
    if job.existing:  # It may have folders of its own.
        return
    for name in filter(None, (config.train.init_from, config.data.head, config.data.draft_model)):
        if not (is_remote(name) or is_hub_name(name) or as_path(name).exists()):
            raise SpecformerError(f"There is no folder at '{name}' to upload. Check the path.")


def check_mesh(config: TrainConfig, model: ModelConfig, shape: Shape) -> None:
    """Lays the mesh out as the trainer will, with numbers in place of the chips."""
    mesh = make_mesh(config.mesh_shape, model, range(shape.chips))
    per_host = shape.chips // shape.hosts
    if mesh.shape[MODEL] > per_host:
        raise SpecformerError(
            f"Each host holds a whole model, and a host of {shape.accelerator_type} has "
            f"{per_host} chips. Set the mesh's model axis to at most {per_host}."
        )
    if shape.hosts > 1 and mesh.size < shape.chips:
        raise SpecformerError(
            f"The mesh uses {mesh.size} of the {shape.chips} chips of {shape.accelerator_type}. "
            f"Set mesh=model={mesh.shape[MODEL]} to use them all, or choose a smaller --tpu."
        )


def make_bundle(config: TrainConfig, output_dir: str) -> Bundle:
    values = config.model_dump(mode="json")
    # The slice fills in the rest, since a run that it resumes may have begun with other defaults.
    values["head"] = config.head.model_dump(mode="json", exclude_unset=True)
    values["output_dir"] = output_dir
    bundle, data = Bundle(values), config.data
    values["model"] = _move_model(config, bundle)
    if config.train.init_from:
        values["train"]["init_from"] = _move_checkpoint(config.train.init_from, "head", bundle)
    if data.head and data.head not in ("lookup", "none"):
        values["data"]["head"] = _move_checkpoint(data.head, "head", bundle)
    if data.draft_model:
        values["data"]["draft_model"] = _move_checkpoint(data.draft_model, "model", bundle)
    if data.corpus and not is_remote(data.corpus):
        if _has_finished_corpus(data.corpus, data):
            values["data"]["corpus"] = _upload("corpus", _files_read_in(data.corpus), bundle)
            return bundle  # It needs no sources.
        logger.info("%s holds no corpus, so the slice makes one in %s.", data.corpus, output_dir)
        values["data"]["corpus"] = None
    if not values["data"]["corpus"] and data.is_endless and data.answer_tokens is None:
        raise SpecformerError(
            "The model's own prompts never run out. Set data.answer_tokens, data.sources, or "
            "data.corpus to a finished corpus."
        )
    for source, moved in zip(data.sources, values["data"]["sources"], strict=True):
        moved["path"] = _move_source(source, data.skip_bad, bundle)
    return bundle


def _move_model(config: TrainConfig, bundle: Bundle) -> str:
    """An adapter whose base is local too arrives beside its base weights."""
    name = config.model
    if is_remote(name) or not as_path(name).exists():
        return name
    lora = fetch_model(name, config.revision, weights=False).lora
    base = lora and lora.settings.base_model_name_or_path
    if not lora or not base or is_remote(base) or is_hub_name(base):
        return _move_checkpoint(name, "model", bundle)
    model = fetch_model(name, None, weights=True)
    weights = {n: file for n, file in _files_read_in(model.base).items() if ".safetensors" in n}
    adapter = {n: lora.path.with_name(n) for n in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
    return _upload("model", weights | _files_read_in(model.folder) | adapter, bundle)


def _move_checkpoint(name: str, what: str, bundle: Bundle) -> str:
    if is_remote(name) or not as_path(name).exists():
        return name
    return _upload(what, _files_read_in(fetch_folder(name, what=what)), bundle)


def _has_finished_corpus(folder: str, data: DataSettings) -> bool:
    if (manifest := Manifest.read(folder)) is None:
        return False
    ending = ShardFolder(folder, manifest).read_ending()
    if ending is None or not (ending.out_of_prompts or data.answer_tokens or data.is_endless):
        raise SpecformerError(
            f"The corpus in {folder} is unfinished. Finish it with `specformer distill`, or set "
            "data.corpus=null to have the slice make one."
        )
    return True


def _move_source(source: Source, skip_bad: bool, bundle: Bundle) -> str:
    if source.path == SELF or source.path.startswith(("gs://", "hf:")):
        return source.path
    if source.path.startswith("tfds:"):
        return _move_tfds_folder(source.path, bundle)
    if source.check(skip_bad=skip_bad) is None:
        raise SpecformerError(f"A slice cannot read the pipe {source.path}. Save it to a file.")
    # Numbers keep the files' order, and leave behind whatever in their names means more than text.
    files = {}
    for index, name in enumerate(find_files(source.path)):
        suffix = format_suffix(name)
        files[f"{index}{suffix if suffix in SUFFIXES else ''}"] = Path(as_path(name))
    return f"{_upload('prompts', files, bundle)}/*"


def _move_tfds_folder(source: str, bundle: Bundle) -> str:
    """It travels with the code, since its reader wants a local disk."""
    folder = re.sub(r":[A-Za-z]\w*(\[.*\])?$", "", source.removeprefix("tfds:"))  # Less the split.
    if is_remote(folder) or not (as_path(folder) / "dataset_info.json").exists():
        return source
    target = f"data-sets/{len(bundle.carried)}"
    bundle.carried[target] = Path(as_path(folder))
    return source.replace(f"tfds:{folder}", f"tfds:{target}", 1)


def _files_read_in(folder: str | Path) -> dict[str, Path]:
    root = Path(as_path(folder))
    return {
        str(file.relative_to(root)): file
        for file in (*root.iterdir(), *root.glob(f"{CHAT_TEMPLATES}/*"))
        if file.suffix in _READ_SUFFIXES and file.is_file()
    }


def _upload(what: str, files: dict[str, Path], bundle: Bundle) -> str:
    """Named by content: the same files make the same run again, and others overwrite nothing."""
    digest = hashlib.sha256()
    for name, file in sorted(files.items()):
        with explain_failure("read", file), file.open("rb") as stream:
            digest.update(ascii(name).encode() + hashlib.file_digest(stream, "sha256").digest())
    folder = f"inputs/{what}-{digest.hexdigest()[:12]}"
    bundle.inputs.update({f"{folder}/{name}": file for name, file in files.items()})
    return f"{bundle.config['output_dir']}/{folder}"
