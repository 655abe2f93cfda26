"""How many slots, and how long: the few sizes that programs are compiled for."""

from dataclasses import dataclass

import jax

from specformer_jax.engine.step import Decoder
from specformer_jax.errors import SpecformerError
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.memory import count_bytes, free_bytes
from specformer_jax.models.mesh import DATA

LENGTH_STEP = 512
BATCH_STEP = 4
# Prompts that share a prefill pass.
PREFILL_ROWS = 4
# Of the free memory. The rest is for activations and logits.
CACHE_SHARE = 0.85


@dataclass(frozen=True)
class Defaults:
    """Where the user sets no limit. On a CPU a wider batch gains little, so it stays modest."""

    slots: int
    server_length: int
    job_bytes: float = float("inf")
    server_bytes: float = float("inf")


ON_A_CPU = Defaults(slots=16, server_length=2048, job_bytes=450 * 2**20, server_bytes=2 * 2**30)
ON_AN_ACCELERATOR = Defaults(slots=64, server_length=4096)


@dataclass(frozen=True)
class CacheSize:
    # Parts of the data axis, and the slots of each.
    shards: int = 0
    slots: int = 0
    # The longest row, and the positions past it for the widest write.
    length: int = 0
    spare: int = 0

    @property
    def rows(self) -> int:
        return self.shards * self.slots

    @property
    def capacity(self) -> int:
        return self.length + self.spare

    @property
    def prefill_rows(self) -> int:
        return min(self.slots, PREFILL_ROWS)

    @property
    def batch_sizes(self) -> list[int]:
        """Those that a draining queue steps down through, smallest first."""
        powers = (BATCH_STEP**i for i in range(self.slots.bit_length()))
        return [*(rows for rows in powers if rows < self.slots), self.slots]


def round_up(length: int) -> int:
    step = max(LENGTH_STEP, 1 << max(length.bit_length() - 3, 0))  # Four sizes to a doubling.
    return -(-length // step) * step


@dataclass(frozen=True)
class CacheSizer:
    """`batch_size` and `max_length` are the user's limits. None: fit the job and the memory."""

    model: TargetModel
    decoder: Decoder
    batch_size: int | None
    max_length: int | None

    @property
    def most_rows(self) -> int:
        return self.batch_size or self._defaults.slots * self._shards

    @property
    def longest(self) -> int:
        return self.max_length or self.model.config.context

    def length_for(self, length: int) -> int:
        return self.max_length or min(round_up(length), self.longest)

    def size_for(self, rows: int, length: int) -> CacheSize:
        """Rounded up, so that similar jobs share their programs."""
        rows, length = min(1 << (rows - 1).bit_length(), self.most_rows), self.length_for(length)
        slots, slot_bytes = -(-rows // self._shards), self.slot_bytes(length)
        free = free_bytes(self.model.mesh)
        fitting = int(free * CACHE_SHARE // slot_bytes)
        if self.batch_size is None:
            # A second slot lets short rows pass a long one.
            modest = max(self._defaults.job_bytes / slot_bytes, 2)
            while slots > max(min(fitting, modest), 1):
                slots //= 2
        if slots > fitting:
            cure = f"--batch-size to {fitting * self._shards}, or lower " if fitting else ""
            raise SpecformerError(
                f"A cache for {slots * self._shards} rows of {length} tokens needs "
                f"{slots * slot_bytes / 1e9:.1f} GB a device, and {free / 1e9:.1f} GB is free. "
                f"Lower {cure}--max-length or --max-new-tokens, or spread it with --mesh."
            )
        return CacheSize(self._shards, slots, length, self._spare)

    def fits_twice(self, size: CacheSize) -> bool:
        needed = 2 * size.slots * self.slot_bytes(size.length)
        return needed <= free_bytes(self.model.mesh) * CACHE_SHARE

    def serving_limits(self) -> tuple[int, int]:
        """The batch size and the max length for a server, which cannot see its job ahead."""
        length = self.max_length or min(self._defaults.server_length, self.longest)
        room = min(self._defaults.server_bytes, free_bytes(self.model.mesh) * CACHE_SHARE)
        slots = int(min(max(room // self.slot_bytes(length), 1), self._defaults.slots))
        return self.batch_size or slots * self._shards, length

    def slot_bytes(self, length: int) -> int:
        return count_bytes(jax.eval_shape(lambda: self.decoder.new_cache(1, length + self._spare)))

    @property
    def _spare(self) -> int:
        """No chain of drafts is as long as a prefill chunk."""
        return self.model.compute.backend.prefill_chunk

    @property
    def _shards(self) -> int:
        return self.model.mesh.shape[DATA]

    @property
    def _defaults(self) -> Defaults:
        return ON_A_CPU if self.model.is_on_cpu else ON_AN_ACCELERATOR
