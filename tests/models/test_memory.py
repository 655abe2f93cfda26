import tracemalloc
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from specformer_jax import SpecformerError
from specformer_jax.models import loader, memory
from specformer_jax.models.checkpoint import LM_HEAD, RandomCheckpoint, SafetensorsCheckpoint
from specformer_jax.models.compute import Compute
from specformer_jax.models.loader import ModelSource, TargetModel
from specformer_jax.models.memory import count_bytes, loaded_bytes, weight_bytes
from specformer_jax.models.presets import PRESETS
from specformer_jax.ops import Backend
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny_model


@pytest.fixture
def sharded(tiny_model):
    return ModelSource.open(str(tiny_model), "float32", "data=2,model=3", jax.devices("cpu"))


@pytest.fixture
def reads(monkeypatch):
    """The name, the whole size and the size read, for each read of a checkpoint."""
    found, read = [], SafetensorsCheckpoint.read

    def spy(self, name, shape, part):
        piece = read(self, name, shape, part)
        found.append((name, np.prod(shape), piece.size))
        return piece

    monkeypatch.setattr(SafetensorsCheckpoint, "read", spy)
    return found


def test_matrices_load_shard_by_shard_and_take_what_was_foreseen(sharded, reads):
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(sharded.load().params))
    assert weight_bytes(sharded.config, 3, 4) == pytest.approx(held, rel=0.01)
    assert all(part < 0.34 * whole for name, whole, part in reads if "proj" in name)
    sizes = {name: whole for name, whole, _ in reads}
    assert sum(part for _, _, part in reads) == sum(sizes.values())


def test_the_lm_heads_copies_come_and_go_before_the_other_weights_load(sharded, reads):
    sharded.load()
    assert [name for name, _, _ in reads[:3]] == [LM_HEAD] * 3


@pytest.mark.parametrize("storage", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("config_lies", [False, True])
def test_each_stored_type_takes_what_was_foreseen_on_a_cpu(storage, config_lies, tmp_path):
    folder = write_tiny_model(
        tmp_path, storage=storage, dtype="bfloat16" if config_lies else storage
    )
    model = TargetModel.open(str(folder), devices=jax.devices("cpu"))
    foreseen = loaded_bytes(model.config, model.compute)
    assert foreseen == pytest.approx(count_bytes(model.params), rel=0.12)  # Panels are padded.


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_a_tied_embedding_is_held_once(backend, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECFORMER_BACKEND", backend)
    # The estimate leaves out the padding of panels, of which this width needs none.
    folder = write_tiny_model(tmp_path, hidden_size=64, tie_word_embeddings=True)
    model = TargetModel.open(str(folder), dtype, devices=jax.devices("cpu"))
    assert model.params["embedding"] is model.params["lm_head"]["kernel"]
    assert loaded_bytes(model.config, model.compute) == pytest.approx(
        count_bytes(model.params), rel=0.12
    )
    stored = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    rows = model.compute.backend.embed(model.params["embedding"], np.arange(len(stored)), dtype)
    np.testing.assert_array_equal(rows, stored.astype(np.float32))


def test_a_draft_vocabulary_is_read_in_blocks(sharded, reads, monkeypatch):
    monkeypatch.setattr(loader, "ROWS_PER_READ", 16)
    tokens = np.array([0, 15, 16, 40, 41, 258])
    rows = sharded.lm_head_rows(tokens)
    assert max(part for _, _, part in reads) <= 16 * 48
    whole = sharded.checkpoint.read(LM_HEAD, (259, 48), (slice(None),))
    np.testing.assert_array_equal(rows, whole[tokens])


@pytest.mark.parametrize("shape", [(30,), (30, 1, 4), (30, 70_000)])
def test_random_shards_are_parts_of_one_tensor(shape):
    read, part = RandomCheckpoint().read, np.s_[7:20, 0:3][: len(shape)]
    whole = read("weight", shape, (slice(None),))
    assert whole.shape == shape
    assert len({row.tobytes() for row in whole}) > 25
    np.testing.assert_array_equal(read("weight", shape, part), whole[part], strict=True)


def test_a_random_shard_is_made_without_the_whole_tensor():
    checkpoint = RandomCheckpoint()
    tracemalloc.start()
    shard = checkpoint.read("weight", (8192, 4096), np.s_[:, 512:1024])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shard.nbytes <= peak < 2 * shard.nbytes


def test_weights_that_cannot_fit_are_refused_before_they_load(tiny_model, reads, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda mesh: 200_000)
    with pytest.raises(SpecformerError, match=r"The weights of .* set the dtype to bfloat16"):
        TargetModel.open(str(tiny_model), "float32", "data=2", jax.devices("cpu"))
    assert not reads


@pytest.mark.parametrize(
    ("layers", "variables", "advice"),
    [
        (96, {}, "only 75% .* XLA_CLIENT_MEM_FRACTION=0.95"),
        (96, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".75"}, "XLA_PYTHON_CLIENT_MEM_FRACTION=0.95"),
        (96, {"XLA_CLIENT_MEM_FRACTION": "0.94"}, "more memory"),
        (128, {}, "more memory"),
    ],
)
def test_a_gpu_is_asked_for_its_other_quarter_where_that_helps(
    layers, variables, advice, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    gpu = mock.Mock(platform="gpu", memory_stats=lambda: {"bytes_limit": 63e9, "bytes_in_use": 0})
    mesh = mock.Mock(local_devices=[gpu], devices=mock.Mock(flat=[gpu]))
    config = replace(PRESETS["qwen3-14b"], layers=PRESETS["qwen3-14b"].layers[:1] * layers)
    with pytest.raises(SpecformerError, match=advice):
        memory.check_weights_fit("It", config, Compute(Backend(), "bfloat16"), mesh)


def test_an_adapters_factors_count(tiny_model, tmp_path, monkeypatch):
    adapter = write_adapter(tmp_path, tiny_model, r=16)
    base = ModelSource.open(str(tiny_model))
    needed = loaded_bytes(base.config, base.compute)
    needed += count_bytes(load_file(adapter / "adapter_model.safetensors"))
    monkeypatch.setattr(memory, "free_bytes", lambda mesh: needed)
    ModelSource.open(str(adapter))
    monkeypatch.setattr(memory, "free_bytes", lambda mesh: needed - 1)
    with pytest.raises(SpecformerError, match="The weights of"):
        ModelSource.open(str(adapter))


def test_a_model_that_caps_its_logits_gets_no_copy_of_its_lm_head(tmp_path):
    """The cap can make unequal logits equal, which bounds on them cannot foresee."""
    folder = write_tiny_model(tmp_path, "gemma4_text", final_logit_softcapping=5.0)
    model = TargetModel.open(str(folder), devices=jax.devices("cpu"))
    assert model.compute.backend.int8_copy_of(model.params["lm_head"]["kernel"]) is None
