"""The decode state: pytrees of fixed shapes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from specformer_jax.ops import KVCache
from specformer_jax.sampling.sampler import RowSampling


class Rows(NamedTuple):
    """The batch of one call. It is small, so the host keeps it and sends it each time."""

    # Where each row's memory is. No two rows share a slot.
    slot: Int[Array, " batch"]
    tokens: Int[Array, "batch capacity"]
    length: Int[Array, " batch"]
    # The length at which the row must end.
    limit: Int[Array, " batch"]
    live: Bool[Array, " batch"]
    sampling: RowSampling


class Memory(NamedTuple):
    """What the models remember of each slot. It stays on the device and is updated in place.

    Nothing is ever rolled back: entries past a row's length are stale, and get overwritten.
    """

    caches: tuple[KVCache, ...]
    drafter: PyTree

    @property
    def slots(self) -> int:
        return len(self.caches[0].keys)

    def view(self, rows: Rows) -> "Memory":
        """The rows' part. Caches are addressed, not copied. A full batch is in slot order."""
        if len(rows.slot) == self.slots:
            return self
        return jax.tree.map(
            lambda x: x.replace(slots=rows.slot) if _is_cache(x) else x[rows.slot],
            self,
            is_leaf=_is_cache,
        )

    def merge(self, view: "Memory", rows: Rows) -> "Memory":
        """Takes back an updated view, for the rows that were live when it was taken."""

        def merge(whole: PyTree, part: PyTree) -> PyTree:
            if _is_cache(part):
                return part.replace(slots=None)
            return whole.at[jnp.where(rows.live, rows.slot, self.slots)].set(part, mode="drop")

        return jax.tree.map(merge, self, view, is_leaf=_is_cache)

    def copy_slot(self, source: Int[Array, ""], target: Int[Array, ""]) -> "Memory":
        return jax.tree.map(lambda x: x.at[target].set(x[source]), self)


def _is_cache(x: PyTree) -> bool:
    return isinstance(x, KVCache)
