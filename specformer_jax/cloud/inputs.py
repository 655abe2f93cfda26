"""A training config for the slice: checked here, and with its local files moved along."""

import hashlib
import logging
import re
from pathlib import Path

from specformer_jax.cloud import uploads
from specformer_jax.cloud.bundle import Bundle
from specformer_jax.cloud.job import Job
from specformer_jax.datasets.sources import Source
from specformer_jax.distill.config import SELF, DataSettings
from specformer_jax.distill.shards import Manifest, ShardFolder
from specformer_jax.errors import SpecformerError
from specformer_jax.files.checkpoint import ADAPTER_CONFIG
from specformer_jax.files.gguf import fetch_gguf, is_gguf_name
from specformer_jax.files.hub import fetch_folder, is_hub_name
from specformer_jax.files.storage import as_path, explain_failure, is_remote
from specformer_jax.models.files import ModelFiles, config_with_base
from specformer_jax.training.config import TrainConfig

logger = logging.getLogger(__name__)


def check_config(config: TrainConfig, job: Job) -> None:
    """Refuses what would fail only once the slice is up."""
    if config.trains_in_int8:
        raise SpecformerError(
            f"quantization={config.quantization} runs on a CPU only. Set quantization=null."
        )
    if job.existing:  # It may have folders of its own.
        return
    for name in filter(None, (config.train.init_from, config.data.head, config.data.draft_model)):
        if not (is_remote(name) or is_hub_name(name) or as_path(name).exists()):
            raise SpecformerError(f"There is no folder at '{name}' to upload. Check the path.")


def check_hub_access(config: TrainConfig, files: ModelFiles, job: Job) -> None:
    """The token that opens a gated model here stays here."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    if job.hf_secret or job.existing:  # A VM may have a token of its own.
        return
    drafters = config.train.init_from, config.data.head, config.data.draft_model
    on_the_hub = [name for name in drafters if name and "/" in name and is_hub_name(name)]
    for name in (*files.commits, *on_the_hub):
        try:
            url = hf_hub_url(name.partition(":")[0], "config.json")  # Less a GGUF file's tag.
            get_hf_file_metadata(url, token=False, timeout=10)
        except errors.RepositoryNotFoundError:  # Which a gated one raises too.
            raise SpecformerError(
                f"The slice cannot download {name}, which is gated, private or missing. Put a "
                "token in Secret Manager, and name it with --hf-secret."
            ) from None
        except Exception:  # A hub that does not answer here may answer there.
            continue


def make_bundle(config: TrainConfig, output_dir: str) -> Bundle:
    # The slice fills in the rest, from its devices or from a run that it resumes.
    values = config.model_dump(mode="json", exclude_unset=True)
    values.setdefault("data", {})
    values["output_dir"] = output_dir
    bundle, data = Bundle(values), config.data
    values["model"] = _move_model(config, bundle)
    if config.tokenizer and _is_local(config.tokenizer):
        files = uploads.description_files(Path(as_path(config.tokenizer)))
        values["tokenizer"] = _upload("tokenizer", files, bundle)
    if config.train.init_from:
        values["train"]["init_from"] = _move_checkpoint(config.train.init_from, "head", bundle)
    if data.corpus and not is_remote(data.corpus):
        if manifest := _finished_corpus(data.corpus, data):
            files = uploads.corpus_files(Path(as_path(data.corpus)), manifest)
            values["data"]["corpus"] = _upload("corpus", files, bundle)
            return bundle  # It needs no sources and no drafter.
        logger.info("%s holds no corpus, so the slice makes one in %s.", data.corpus, output_dir)
        values["data"]["corpus"] = None
    is_chosen = config.chooses_defaults and "answer_tokens" not in data.model_fields_set
    has_size = data.answer_tokens or is_chosen
    if not values["data"].get("corpus") and data.is_endless and not has_size:
        raise SpecformerError(
            "The model's own prompts never run out. Set data.answer_tokens, data.sources, or "
            "data.corpus to a finished corpus."
        )
    if data.head and data.head not in ("lookup", "none"):
        values["data"]["head"] = _move_checkpoint(data.head, "head", bundle)
    if data.draft_model:
        values["data"]["draft_model"] = _move_checkpoint(data.draft_model, "model", bundle)
    for source, moved in zip(data.sources, values["data"].get("sources", []), strict=True):
        moved["path"] = _move_source(source, data.skip_bad, bundle)
    return bundle


def _move_model(config: TrainConfig, bundle: Bundle) -> str:
    """An adapter whose base is local too arrives beside its base weights."""
    name = config.model
    if not _is_local(name):
        return name
    lora = config.model_files(weights=False).lora
    base = lora and lora.settings.base_model_name_or_path
    if not lora or not base or is_remote(base) or is_hub_name(base):
        return _move_checkpoint(name, "model", bundle)
    model, adapter = config.model_files(weights=True), lora.path.parent
    if model.gguf:
        moved = config_with_base(adapter, _move_gguf(base, bundle))
        files = uploads.description_files(adapter) | uploads.adapter_files(adapter)
        return _upload("model", files | {ADAPTER_CONFIG: moved}, bundle)
    for folder in (model.base, adapter):  # `model.folder` may hold copies of what they link to.
        uploads.description_files(folder)
    files = uploads.weight_files(model.base) | uploads.description_files(model.folder)
    files |= uploads.adapter_files(adapter) | {ADAPTER_CONFIG: config_with_base(adapter, ".")}
    return _upload("model", files, bundle)


def _move_checkpoint(name: str, what: str, bundle: Bundle) -> str:
    if not _is_local(name):
        return name
    if what == "model" and is_gguf_name(name):
        return _move_gguf(name, bundle)
    folder = fetch_folder(name, what=what)
    files = uploads.description_files(folder) | uploads.weight_files(folder)
    return _upload(what, files | uploads.adapter_files(folder), bundle)


def _move_gguf(name: str, bundle: Bundle) -> str:
    files = uploads.gguf_files(fetch_gguf(name, weights=True).paths)
    return f"{_upload('gguf', files, bundle)}/{min(files)}"


def _is_local(name: str) -> bool:
    return not is_remote(name) and as_path(name).exists()


def _finished_corpus(folder: str, data: DataSettings) -> Manifest | None:
    if (manifest := Manifest.read(folder)) is None:
        return None
    ending = ShardFolder(folder, manifest).read_ending()
    if ending is None or not (ending.out_of_prompts or data.answer_tokens or data.is_endless):
        raise SpecformerError(
            f"The corpus in {folder} is unfinished. Finish it with `specformer distill`, or set "
            "data.corpus=null to have the slice make one."
        )
    return manifest


def _move_source(source: Source, skip_bad: bool, bundle: Bundle) -> str:
    if source.path == SELF or source.path.startswith(("gs://", "hf:")):
        return source.path
    if source.path.startswith("tfds:"):
        return _move_tfds_folder(source.path, bundle)
    if source.check(skip_bad=skip_bad) is None:
        raise SpecformerError(f"A slice cannot read the pipe {source.path}. Save it to a file.")
    return f"{_upload('prompts', uploads.prompt_files(source.path), bundle)}/*"


def _move_tfds_folder(source: str, bundle: Bundle) -> str:
    """It travels with the code, since its reader wants a local disk."""
    folder = re.sub(r":[A-Za-z]\w*(\[.*\])?$", "", source.removeprefix("tfds:"))  # Less the split.
    if is_remote(folder) or not (as_path(folder) / "dataset_info.json").exists():
        return source
    target = f"data-sets/{len(bundle.carried)}"
    for name, file in uploads.tfds_files(Path(as_path(folder))).items():
        bundle.carried[f"{target}/{name}"] = file
    return source.replace(f"tfds:{folder}", f"tfds:{target}", 1)


def _upload(what: str, files: uploads.Files, bundle: Bundle) -> str:
    """Named by content: the same files make the same run again, and others overwrite nothing."""
    digest = hashlib.sha256()
    for name, file in sorted(files.items()):
        with explain_failure("read", file), file.open("rb") as stream:
            digest.update(ascii(name).encode() + hashlib.file_digest(stream, "sha256").digest())
    folder = f"inputs/{what}-{digest.hexdigest()[:12]}"
    bundle.inputs.update({f"{folder}/{name}": file for name, file in files.items()})
    return f"{bundle.config['output_dir']}/{folder}"
