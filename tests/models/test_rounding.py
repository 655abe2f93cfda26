"""Rounding an ordinary checkpoint as it loads."""

import gguf
import jax.numpy as jnp
import numpy as np
import pytest

from specformer_jax import SpecformerError
from specformer_jax.models.loader import ModelSource
from specformer_jax.models.quantization.rounding import QUANTIZATIONS, round_matrix
from tests.support.gguf_files import rewrite


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_it_equals_the_gguf_package_bit_for_bit(quantization, dtype):
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[quantization.upper()]
    matrix = rng.normal(size=(700, 128)) * 10.0 ** rng.integers(-7, 3, (700, 1))
    # Zeros, halves that are ties, peaks of both signs, and the float32 just below a half.
    matrix[0], matrix[1:40] = 0, rng.integers(-16, 17, (39, 128)) / 2
    matrix[20:41, ::32], matrix[40, 1] = 127, 0.49999997
    matrix = matrix.astype(dtype)
    expected = gguf.dequantize(gguf.quantize(matrix.astype(np.float32), kind), kind)
    assert round_matrix(matrix, quantization).widened().tobytes() == expected.tobytes()


def test_each_rounding_is_a_model_of_its_own_and_a_copy_of_the_original(converted):
    models = [
        ModelSource.open(str(converted / "llama"), quantization=x) for x in (None, *QUANTIZATIONS)
    ]
    assert [model.config.bits_per_weight for model in models] == [None, 8.5, 4.5]
    for model in models:
        assert [model.has_fingerprint(x.fingerprint) for x in models] == [
            x is model for x in models
        ]
        assert model.is_copy_of(models[0].fingerprint)


def test_a_width_that_is_no_multiple_of_a_block_stays_as_it_is(tiny_model):
    checkpoint = ModelSource.open(str(tiny_model), quantization="q4_0").checkpoint
    up, down = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "down"))
    assert checkpoint.read_quantized(up, (96, 48), slice(None)) is None
    assert checkpoint.read(up, (96, 48), (slice(None),)).dtype == jnp.bfloat16
    assert checkpoint.read_quantized(down, (48, 96), slice(None)).bits == 4


def test_an_unknown_or_a_second_rounding_is_refused(converted, tmp_path):
    with pytest.raises(SpecformerError, match=r"'int8' is not supported\. Use q8_0 or q4_0"):
        ModelSource.open("no/such-model", quantization="int8")
    file = rewrite(
        converted / "llama.gguf", tmp_path / "a.gguf", kind=gguf.GGMLQuantizationType.Q8_0
    )
    with pytest.raises(SpecformerError, match="is quantised already"):
        ModelSource.open(str(file), quantization="q4_0")
