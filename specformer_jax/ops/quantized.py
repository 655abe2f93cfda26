"""The one type that every quantised format becomes, before a back end lays it out."""

import math
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Float32, Int, Int8, Shaped


@dataclass(frozen=True)
class Quantized:
    """A matrix on the host, whose weights are `scale * (code - zero) + offset`.

    A block of inputs shares a scale and an offset. GGUF's K types cut a block into groups, and
    multiply both by a small integer for each.
    """

    # uint8 below 2 ** bits, or float8_e4m3fn.
    codes: Shaped[np.ndarray, "out in"]
    bits: int
    # A row's last block may be shorter.
    block: int
    # float16 or float32, both alike.
    scales: Float[np.ndarray, "out blocks"]
    offsets: Float[np.ndarray, "out blocks"] | None = None
    zero: int = 0
    group_scales: Int8[np.ndarray, "out groups"] | None = None
    group_offsets: Int8[np.ndarray, "out groups"] | None = None
    # The input that each column of `codes` multiplies, if they are not in order.
    order: Int[np.ndarray, " in"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def is_integer(self) -> bool:
        return self.codes.dtype == np.uint8

    @property
    def group(self) -> int:
        """How many inputs share their scale in the end."""
        if self.group_scales is None:
            return self.block
        return self.shape[1] // self.group_scales.shape[1]

    @property
    def format(self) -> tuple[object, ...]:
        """Matrices for which this is equal can be joined along their outputs, array by array."""
        layouts = ((name, x.dtype, x.shape[1]) for name, x in self.arrays().items())
        return self.bits, self.block, self.zero, *layouts

    def arrays(self) -> dict[str, np.ndarray]:
        """The fields that have a row for each output."""
        names = "codes", "scales", "offsets", "group_scales", "group_offsets"
        return {name: x for name in names if (x := getattr(self, name)) is not None}

    def rows(self, index: slice | Int[np.ndarray, " count"]) -> "Quantized":
        return replace(self, **{name: x[index] for name, x in self.arrays().items()})  # type: ignore[arg-type]

    def padded(self, rows: int) -> "Quantized":
        """With rows of zeros added, until it has that many."""
        if not (missing := rows - self.shape[0]):
            return self
        arrays = {name: np.pad(x, [(0, missing), (0, 0)]) for name, x in self.arrays().items()}
        return replace(self, **arrays)  # type: ignore[arg-type]

    def input_shard(self, shard: int, shards: int) -> "Quantized":
        """One of equal runs of the columns of `codes`. They all have the same format."""
        if shards == 1:
            return self
        size, whole = self.shape[1] // shards, self
        if size % self.block:
            flat = self.with_one_level()
            block = math.gcd(flat.block, size)
            owners = np.arange(0, self.shape[1], block) // flat.block
            offsets = None if flat.offsets is None else flat.offsets[:, owners]
            whole = replace(flat, block=block, scales=flat.scales[:, owners], offsets=offsets)
        arrays = {name: np.hsplit(x, shards)[shard] for name, x in whole.arrays().items()}
        order = None if self.order is None else np.split(self.order, shards)[shard]
        return replace(whole, **arrays, order=order)  # type: ignore[arg-type]

    def with_one_level(self) -> "Quantized":
        """The same weights, with a float32 scale and offset for each group."""

        def combined(blocks: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
            wide = blocks.astype(np.float32)
            return wide if groups is None else wide.repeat(self.block // self.group, 1) * groups

        offsets = None if self.offsets is None else combined(self.offsets, self.group_offsets)
        scales = combined(self.scales, self.group_scales)
        return Quantized(
            self.codes, self.bits, self.group, scales, offsets, self.zero, order=self.order
        )

    def widened(self) -> Float32[np.ndarray, "out in"]:
        flat, inputs = self.with_one_level(), self.shape[1]
        weights = self.codes.astype(np.float32)
        weights -= self.zero
        weights *= flat.scales.repeat(flat.block, axis=1)[:, :inputs]
        if flat.offsets is not None:
            weights += flat.offsets.repeat(flat.block, axis=1)[:, :inputs]
        return weights if self.order is None else weights[:, np.argsort(self.order)]
