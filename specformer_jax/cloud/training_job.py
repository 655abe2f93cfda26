"""From a training config to a job that is ready to submit."""

from dataclasses import replace

from specformer_jax.cloud.bundle import Bundle
from specformer_jax.cloud.forecast import Forecast, forecast
from specformer_jax.cloud.inputs import check_config, check_hub_access, make_bundle
from specformer_jax.cloud.job import Job
from specformer_jax.distill.corpus_folder import is_started
from specformer_jax.errors import SpecformerError
from specformer_jax.files.hub import is_hub_name
from specformer_jax.files.storage import is_remote
from specformer_jax.training.config import TrainConfig
from specformer_jax.training.planning.preflight import check_pack_length


def prepare_training(
    config: TrainConfig, job: Job, *, dry_run: bool
) -> tuple[Job, Bundle, Forecast | str]:
    """Refuses what would fail on the slice. In place of a forecast, it may say why it has none."""
    check_config(config, job)
    needs = _check_model(config, job, dry_run)
    bundle = make_bundle(config, job.output_dir)
    return replace(job, prefetches=is_hub_name(config.model)), bundle, needs


def _check_model(config: TrainConfig, job: Job, dry_run: bool) -> Forecast | str:
    try:
        files = config.model_files(weights=False)
    except SpecformerError as error:
        if not dry_run:
            raise
        return str(error)
    check_hub_access(config, files, job)
    corpus = config.data.corpus
    has_corpus = corpus is not None and (is_remote(corpus) or is_started(corpus))
    # A length that is chosen fits the packs.
    is_chosen = config.chooses_defaults and "max_length" not in config.data.model_fields_set
    if not (has_corpus or is_chosen):
        check_pack_length(config, files.config.context)
    if job.tpu is None:
        return "Give the VM's size with --tpu."
    return forecast(config, files, job.shape)
