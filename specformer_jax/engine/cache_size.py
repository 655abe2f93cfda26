"""How many rows, and how long: the few shapes that programs are compiled for."""

from dataclasses import dataclass

import jax
from jaxtyping import PyTree

from specformer_jax.engine.step import Decoder
from specformer_jax.errors import SpecformerError
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.memory import free_bytes
from specformer_jax.models.mesh import DATA

LENGTH_STEP = 512
WIDTH_STEP = 4
DEFAULT_BATCH = {"cpu": 16}
DEFAULT_ACCELERATOR_BATCH = 64
# Of the free memory. The rest is for activations and logits.
CACHE_SHARE = 0.85
# On a CPU a wider batch gains little, so a default one stays modest.
DEFAULT_CPU_CACHE_BYTES = 450 * 2**20


@dataclass(frozen=True)
class Size:
    # Parts of the data axis, and the slots of each.
    shards: int
    slots: int
    # The longest row, and the positions past it for the widest write.
    length: int
    spare: int

    @property
    def rows(self) -> int:
        return self.shards * self.slots

    @property
    def capacity(self) -> int:
        return self.length + self.spare

    @property
    def widths(self) -> list[int]:
        """The batch widths that a draining queue steps down through, narrowest first."""
        powers = (WIDTH_STEP**i for i in range(self.slots.bit_length()))
        return [*(width for width in powers if width < self.slots), self.slots]


@dataclass(frozen=True)
class Sizer:
    """`batch_size` and `max_length` are the user's limits. None: fit the job and the memory."""

    model: TargetModel
    decoder: Decoder
    deepest: int
    batch_size: int | None
    max_length: int | None

    @property
    def most_rows(self) -> int:
        default = DEFAULT_BATCH.get(self._device.platform, DEFAULT_ACCELERATOR_BATCH)
        return self.batch_size or default * self.model.mesh.shape[DATA]

    @property
    def longest(self) -> int:
        return self.max_length or self.model.config.context

    def size_for(self, rows: int, length: int) -> Size:
        """Rounded up, so that similar jobs share their programs."""
        shards = self.model.mesh.shape[DATA]
        rows = min(1 << (rows - 1).bit_length(), self.most_rows)
        step = max(LENGTH_STEP, 1 << max(length.bit_length() - 3, 0))  # Four sizes to a doubling.
        length = self.max_length or min(-(-length // step) * step, self.longest)
        spare = max(self.model.compute.backend.prompt_chunk, self.deepest + 1)
        slot_bytes = count_bytes(jax.eval_shape(lambda: self.decoder.new_memory(1, length + spare)))
        slots, free = -(-rows // shards), free_bytes(self.model.mesh)
        fitting = int(free * CACHE_SHARE // slot_bytes)
        if self.batch_size is None:
            modest = (
                DEFAULT_CPU_CACHE_BYTES // slot_bytes if self._device.platform == "cpu" else slots
            )
            while slots > max(min(fitting, modest), 1):
                slots //= 2
        if slots > fitting:
            cure = f"--batch-size to {fitting * shards}, or lower " if fitting else ""
            raise SpecformerError(
                f"A cache for {slots * shards} rows of {length} tokens needs "
                f"{slots * slot_bytes / 1e9:.1f} GB a device, and {free / 1e9:.1f} GB is free. "
                f"Lower {cure}--max-length or --max-new-tokens, or spread it with --mesh."
            )
        return Size(shards, slots, length, spare)

    @property
    def _device(self) -> jax.Device:
        return self.model.mesh.devices.flat[0]


def count_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
