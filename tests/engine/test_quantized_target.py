"""What works on a model also works on a quantised one."""

import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from specformer_jax import Sampling, SpecformerError
from specformer_jax.drafters.formats.head import Head
from specformer_jax.models import memory
from specformer_jax.models.loader import ModelSource, TargetModel
from specformer_jax.models.memory import count_bytes, loaded_bytes
from specformer_jax.models.weights import weight_table
from specformer_jax.training.config import load_train_config
from specformer_jax.training.run import train
from tests.models.test_loader import edit_config
from tests.models.test_transformer import TOKENS, forward
from tests.support.adapters import load_with_peft, write_adapter
from tests.support.checkpoints import write_tiny_model
from tests.support.engines import DRAFT_MODEL, make_engine, ragged_prompts, tokens_of
from tests.support.quantized import rewrite_as_gptq
from tests.support.reference import states_and_logits
from tests.support.runs import metrics_of, tiny_settings

SIZES = {"hidden_size": 96, "intermediate_size": 192, "head_dim": 16}
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def gptq(tmp_path_factory):
    return rewrite_as_gptq(write_tiny_model(tmp_path_factory.mktemp("gptq"), "qwen2", **SIZES))


@pytest.fixture(scope="module")
def widened(gptq, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("widened"), ModelSource.open(str(gptq))
    shutil.copytree(gptq, folder, dirs_exist_ok=True)
    edit_config(folder, quantization_config=None, dtype="float32")
    tensors = {
        name: source.checkpoint.read(name, shape, (slice(None),)).astype(np.float32, order="C")
        for weight in weight_table(source.config)
        for name, shape in weight.tensors.items()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_its_memory_is_foreseen_before_the_download_and_after(gptq, tmp_path, monkeypatch):
    for options in ({"quantization": "q4_0"}, {}):
        folder = write_tiny_model(tmp_path, tie_word_embeddings=True, **SIZES) if options else gptq
        model = TargetModel.open(str(folder), "bfloat16", "data=2", jax.devices("cpu"), **options)
        foreseen = loaded_bytes(model.config, model.compute)
        assert foreseen == pytest.approx(count_bytes(model.params), rel=0.05)
    alone = ModelSource.open(str(gptq))  # One device may have another back end.
    foreseen = loaded_bytes(alone.config, alone.compute)
    shutil.copy(gptq / "config.json", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    for free, named in (
        (foreseen, "no .safetensors weights"),
        (foreseen // 2, "weights of .* need"),
    ):
        monkeypatch.setattr(memory, "free_bytes", lambda _, free=free: free)
        with pytest.raises(SpecformerError, match=named):
            ModelSource.open(str(tmp_path))


def test_its_fingerprint_covers_the_scales(gptq, tmp_path):
    shutil.copytree(gptq, tmp_path, dirs_exist_ok=True)
    expected = ModelSource.open(str(gptq)).fingerprint
    assert ModelSource.open(str(tmp_path)).fingerprint == expected
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.scales"][1, 7] *= 2
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    assert ModelSource.open(str(tmp_path)).fingerprint != expected


@pytest.mark.parametrize("mesh", [None, pytest.param("data=1,model=2", marks=SLOW)])
def test_a_lora_applies_as_in_peft(mesh, gptq, widened, tmp_path):
    write_adapter(tmp_path, widened, target_modules="all-linear")
    _, expected = states_and_logits(load_with_peft(tmp_path, widened), TOKENS)
    config = tmp_path / "adapter_config.json"
    config.write_text(config.read_text().replace(str(widened), str(gptq)))
    model = TargetModel.open(str(tmp_path), "float32", mesh, jax.devices("cpu") if mesh else None)
    assert model.config.bits_per_weight < 8
    error = np.linalg.norm(forward(model, TOKENS)[1] - expected) / np.linalg.norm(expected)
    assert error < (1e-4 if mesh else 0.06)  # The CPU kernels round the activations.


@SLOW
@pytest.mark.parametrize(
    ("mesh", "quantization"), [(None, None), (None, "q4_0"), ("data=1,model=2", "q8_0")]
)
def test_tokens_depend_on_neither_drafts_nor_the_batch(mesh, quantization, gptq, tmp_path):
    tied = write_tiny_model(tmp_path, tie_word_embeddings=True, **SIZES)
    options = {"devices": jax.devices("cpu") if mesh else None, "quantization": quantization}
    model = TargetModel.open(str(tied if quantization else gptq), "float32", mesh, **options)

    def generate(*settings, **keys):
        engine = make_engine(model, *settings, **keys)
        return tokens_of(engine.generate(ragged_prompts(), Sampling(max_new_tokens=24)))

    expected = generate("none", 0, 1)
    assert generate(DRAFT_MODEL, 3, 1) == expected
    assert generate("eagle3", 4, 4, draft_budget=2) == expected
    assert generate("lookup", 2, 8) == expected


@SLOW
@pytest.mark.parametrize(
    ("is_gptq", "key"),
    [
        (True, "quantization=null"),
        (True, "quantization=int8"),
        (True, "quantization=int8-head"),
        (True, "mesh=data=1,model=2"),
        (False, "quantization=q4_0"),
    ],
)
def test_a_head_is_distilled_and_trained(is_gptq, key, gptq, tmp_path):
    model = gptq if is_gptq else write_tiny_model(tmp_path / "m", tie_word_embeddings=True, **SIZES)
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(f'{{"prompt": "Count to {i}."}}\n' for i in range(24)))
    keys = [*tiny_settings(model, prompts), "head.kind=hass", f"output_dir={tmp_path}/run", key]
    train(load_train_config(None, keys))
    losses = metrics_of(tmp_path / "run", "loss")
    assert losses[-1] < losses[0]
    assert Head.load(tmp_path / "run" / "head").settings.kind == "hass"
