"""Batches from the states that distillation recorded, against the teacher's own pass."""

import jax
import numpy as np
import pytest

from specformer_jax.models.loader import TargetModel
from specformer_jax.models.transformer import Transformer
from specformer_jax.training.batch_source import BatchSource
from specformer_jax.training.packing import Packer
from specformer_jax.training.run import distill
from tests.support.checkpoints import write_tiny_model
from tests.support.corpora import QUESTIONS, write_records

slow = pytest.mark.slow


def recorded_run(configure, folder, family, *changes):
    """Its prompts share a prefix, and some have two turns."""
    turns = [{"turns": [f"Be brief. {q}", "Why?"][: 1 + i % 2]} for i, q in enumerate(QUESTIONS)]
    (folder / "model").mkdir()
    model = write_tiny_model(folder / "model", family)
    sources = f"data.sources=[{write_records(folder, turns)}]"
    config = configure(
        f"model={model}", sources, "data.max_length=128", "train.cache_gb=1", *changes
    )
    packer = Packer(distill(config).train, 256)
    model = TargetModel.open(config.model, "float32", config.mesh_shape, jax.devices())
    return config, model, packer.packs(range(len(packer)))


def assert_teaches_alike(found, config, model, packs):
    unrecorded = config.model_copy(update={"output_dir": f"{config.output_dir}/other"})
    found, expected = jax.device_get((found, BatchSource.of(unrecorded, model)(packs)))
    for row, span in packs.sequences():
        read = row, slice(span.start, span.stop - 1)
        states = (np.float32(batch.hidden_states[read]) for batch in (found, expected))
        np.testing.assert_allclose(*states, rtol=2**-7, atol=2e-3)
        np.testing.assert_allclose(
            found.likely_log_probs[read], expected.likely_log_probs[read], atol=0.1
        )


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", []),
        pytest.param("llama", ["data.k=2", "head.kind=eagle3"], marks=slow),
        pytest.param("llama", ["mesh=data=2,model=2"], marks=slow),
        pytest.param("qwen3_5_text", [], marks=slow),
    ],
)
def test_the_model_reads_no_token_twice(family, changes, configure, tmp_path, monkeypatch):
    config, model, packs = recorded_run(configure, tmp_path, family, *changes)
    with monkeypatch.context() as patch:
        patch.delattr(Transformer, "__call__")
        found = BatchSource.of(config, model)(packs)
    assert_teaches_alike(found, config, model, packs)
    batches, validation = len(found.tokens), config.data.validation_prompts
    assert len(list((tmp_path / "cache").iterdir())) <= batches + validation


def test_the_teacher_makes_up_for_deleted_files(configure, tmp_path):
    config, model, packs = recorded_run(configure, tmp_path, "llama")
    for path in sorted((tmp_path / "cache").iterdir())[::4]:
        path.unlink()
    assert_teaches_alike(BatchSource.of(config, model)(packs), config, model, packs)
