"""Random quantised matrices, and checkpoints that hold them."""

import json
import zlib
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from specformer_jax.models.checkpoint import Checkpoint
from specformer_jax.ops.quantized import Quantized

FORMATS = {
    "4 bits": {"bits": 4, "block": 32},
    "5 bits, offsets": {"bits": 5, "block": 32, "has_offsets": True},
    "4 bits, two levels": {"bits": 4, "block": 64, "group": 32, "has_offsets": True},
    "6 bits, two levels": {"bits": 6, "block": 64, "group": 16},
    "8 bits by column": {"bits": 8},
    "FP8 by block": {"bits": 8, "block": 128, "is_float": True},
    "reordered": {"bits": 4, "block": 32, "has_offsets": True, "is_reordered": True},
}


def random_quantized(
    shape,
    bits,
    block=None,
    group=None,
    has_offsets=False,
    is_float=False,
    is_reordered=False,
    seed=0,
):
    """Its rows have a norm of about 1."""
    rng, (outputs, inputs) = np.random.default_rng(seed), shape
    block, zero = block or inputs, 0 if is_float else 2 ** (bits - 1)
    codes = rng.integers(0, 2**bits, shape, np.uint8)
    if is_float:
        codes = rng.normal(0, 70, shape).astype(jnp.float8_e4m3fn)
    unit = 2 / 2 ** (bits - 1) / inputs**0.5 / (4 if group else 1)
    scales = (rng.uniform(0.5, 1.5, (outputs, -(-inputs // block))) * unit).astype(np.float16)
    matrix = Quantized(codes, bits, block, scales, scales[::-1] if has_offsets else None, zero)
    if group:
        steps = rng.integers(-7, 8, (outputs, inputs // group), np.int8)
        matrix = replace(matrix, group_scales=steps)
        matrix = replace(matrix, group_offsets=steps[::-1] if has_offsets else None)
    return replace(matrix, order=rng.permutation(inputs) if is_reordered else None)


class RandomlyQuantized(Checkpoint):
    """`base` with random matrices. `formats` maps parts of their names to keys of FORMATS."""

    def __init__(self, base, formats, stays_packed=True):
        self.base, self.formats, self.stays_packed = base, formats, stays_packed

    def __contains__(self, name):
        return name in self.base

    def read(self, name, shape, part):
        matrix = self._matrix(name, shape)
        return matrix.widened()[part] if matrix else self.base.read(name, shape, part)

    def read_quantized(self, name, shape, rows):
        matrix = self._matrix(name, shape)
        return matrix.rows(rows) if matrix and self.stays_packed else None

    def _matrix(self, name, shape):
        for part, kind in self.formats.items():
            if part in name and len(shape) == 2:
                return random_quantized(shape, **FORMATS[kind], seed=zlib.crc32(name.encode()))
        return None


def rewrite_as_gptq(folder, skipped=("k_proj",)):
    """Gives a tiny model's layers random matrices of 4 bits, with zero points and act-order."""
    tensors, rng = (
        safetensors.numpy.load_file(folder / "model.safetensors"),
        np.random.default_rng(0),
    )
    for name in [name for name in tensors if "_proj" in name and name.endswith("weight")]:
        if any(part in name for part in skipped):
            continue
        weight, module = tensors.pop(name), name.removesuffix("weight")
        (outputs, inputs), unit = weight.shape, weight.astype(np.float32).std() / 4.6
        groups = inputs // 32
        codes = rng.integers(0, 2**32, (inputs // 8, outputs), np.uint32)
        zeros = 0x66666666 + (rng.integers(0, 2**31, (groups, outputs // 8), np.int32) & 0x11111111)
        tensors |= {
            f"{module}qweight": codes.view(np.int32),
            f"{module}qzeros": zeros,
            f"{module}scales": (unit * rng.uniform(0.5, 1.5, (groups, outputs))).astype(np.float16),
            f"{module}g_idx": rng.permutation(inputs).astype(np.int32) // 32,
        }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
