"""Small corpora from tiny models."""

import functools
import json

from specformer_jax.distill.corpus_folder import check_sources, ensure_corpus
from specformer_jax.models.loader import TargetModel
from specformer_jax.progress import no_progress
from specformer_jax.training.config import load_train_config

SMALL = {
    "max_new_tokens": 12,
    "max_length": 256,
    "validation_prompts": 2,
    "shard_prompts": 5,
    "batch_size": 4,
}
QUESTIONS = [f"What is {number} squared?" for number in range(17)]

open_model = functools.cache(TargetModel.open)


def write_records(folder, records):
    file = folder / "prompts.jsonl"
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(file)


def distill_config(model, output_dir, *overrides, **data):
    keys = [f"data.{key}={json.dumps(value)}" for key, value in (SMALL | data).items()]
    return load_train_config(
        None, [f"model={model}", f"output_dir={output_dir}", *keys, *overrides]
    )


def distill(model, output_dir, *overrides, progress=no_progress, **data):
    config = distill_config(model, output_dir, *overrides, **data)
    check_sources(config)
    return ensure_corpus(config, open_model(config.model), progress)
