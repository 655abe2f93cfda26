"""From the blocks of GGUF's types to `Quantized`. Their layouts are those of ggml-common.h."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from jaxtyping import Float16, Int8, UInt8

from specformer_jax.ops.quantized import Quantized

Blocks = UInt8[np.ndarray, "blocks bytes"]


def _q8_0(blocks: Blocks) -> Quantized:
    return Quantized(blocks[:, 2:] ^ 128, 8, 32, _half(blocks, 0), zero=128)


def _q4_0(blocks: Blocks) -> Quantized:
    return Quantized(_codes(blocks[:, 2:], 4, 16), 4, 32, _half(blocks, 0), zero=8)


def _q4_1(blocks: Blocks) -> Quantized:
    return Quantized(_codes(blocks[:, 4:], 4, 16), 4, 32, _half(blocks, 0), _half(blocks, 2))


def _q5_0(blocks: Blocks) -> Quantized:
    return Quantized(_five_bit_codes(blocks[:, 2:]), 5, 32, _half(blocks, 0), zero=16)


def _q5_1(blocks: Blocks) -> Quantized:
    return Quantized(_five_bit_codes(blocks[:, 4:]), 5, 32, _half(blocks, 0), _half(blocks, 2))


def _q4_k(blocks: Blocks) -> Quantized:
    return _with_six_bit_groups(blocks, _codes(blocks[:, 16:], 4, 32), 4)


def _q5_k(blocks: Blocks) -> Quantized:
    codes = _codes(blocks[:, 48:], 4, 32)
    codes |= _codes(blocks[:, 16:48], 1, 32) * 16
    return _with_six_bit_groups(blocks, codes, 5)


def _q6_k(blocks: Blocks) -> Quantized:
    codes = _codes(blocks[:, :128], 4, 64)
    codes |= _codes(blocks[:, 128:192], 2, 32) * 16
    groups = blocks[:, 192:208].astype(np.int8)
    return Quantized(codes, 6, 256, _half(blocks, 208), zero=32, group_scales=groups)


# Each gives a row for each block.
PACKED_TYPES: dict[GGMLQuantizationType, Callable[[Blocks], Quantized]] = {
    GGMLQuantizationType.Q8_0: _q8_0,
    GGMLQuantizationType.Q4_0: _q4_0,
    GGMLQuantizationType.Q4_1: _q4_1,
    GGMLQuantizationType.Q5_0: _q5_0,
    GGMLQuantizationType.Q5_1: _q5_1,
    GGMLQuantizationType.Q4_K: _q4_k,
    GGMLQuantizationType.Q5_K: _q5_k,
    GGMLQuantizationType.Q6_K: _q6_k,
}
FLOAT_TYPES = {
    GGMLQuantizationType.F32: np.dtype(np.float32),
    GGMLQuantizationType.F16: np.dtype(np.float16),
    GGMLQuantizationType.BF16: np.dtype(jnp.bfloat16),
}


def unpack(data: UInt8[np.ndarray, "rows bytes"], kind: GGMLQuantizationType) -> Quantized:
    size = GGML_QUANT_SIZES[kind][1]
    blocks = PACKED_TYPES[kind](data.reshape(-1, size))
    rows, count = len(data), data.shape[1] // size
    arrays = {name: x.reshape(rows, count * x.shape[1]) for name, x in blocks.arrays().items()}
    return replace(blocks, **arrays)  # type: ignore[arg-type]


def _half(blocks: Blocks, at: int) -> Float16[np.ndarray, "blocks 1"]:
    return blocks[:, at : at + 2].view("<f2").copy()


def _codes(packed: Blocks, bits: int, run: int) -> UInt8[np.ndarray, "blocks codes"]:
    """Each `run` bytes hold a run of codes in their lowest bits, and the next in those above."""
    words, shifts = np.ascontiguousarray(packed).view(np.uint64), range(0, 8, bits)
    # As items of their own, runs are moved many times faster than as rows of bytes.
    runs = np.empty((len(packed), packed.shape[1] // run, len(shifts)), f"V{run}")
    for i, shift in enumerate(shifts):
        plane = words >> shift
        plane &= (2**bits - 1) * 0x0101010101010101  # Eight bytes at a time.
        runs[:, :, i] = plane.view(runs.dtype)
    return runs.view(np.uint8).reshape(len(packed), packed.shape[1] * len(shifts))


def _five_bit_codes(packed: Blocks) -> UInt8[np.ndarray, "blocks 32"]:
    codes = _codes(packed[:, 4:], 4, 16)
    codes |= np.unpackbits(packed[:, :4].ravel(), bitorder="little").reshape(-1, 32) * 16
    return codes


def _with_six_bit_groups(blocks: Blocks, codes: Blocks, bits: int) -> Quantized:
    """Twelve bytes hold the scales and minima of eight groups. Four bytes are worked at a time."""
    scales, minima, rest = blocks[:, 4:16].view("<u4").T

    def groups(first: np.ndarray, low: np.ndarray) -> Int8[np.ndarray, "blocks 8"]:
        last = low & 0x0F0F0F0F | first >> 2 & 0x30303030
        return np.stack([first & 0x3F3F3F3F, last], axis=1).view(np.int8)

    return Quantized(
        codes,
        bits,
        block=256,
        scales=_half(blocks, 0),
        offsets=-_half(blocks, 2),
        group_scales=groups(scales, rest),
        group_offsets=groups(minima, rest >> 4),
    )
