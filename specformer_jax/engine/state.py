"""What the device's programs take and give: pytrees of fixed shapes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from specformer_jax.drafters.base import Text
from specformer_jax.models.layers.decoder import LayerCache
from specformer_jax.ops import KVCache
from specformer_jax.sampling.logprobs import Logprobs
from specformer_jax.sampling.metadata import SamplingMetadata

NO_TOKEN = -1


class Weights(NamedTuple):
    model: PyTree[Array]
    drafter: PyTree[Array]


class BatchState(NamedTuple):
    """The rows of one call. It is small, so the host keeps it and sends it each time."""

    # No two rows share a slot, and slots rise.
    slot: Int[Array, " rows"]
    tokens: Int[Array, "rows capacity"]
    length: Int[Array, " rows"]
    # The length at which the row must end.
    limit: Int[Array, " rows"]
    live: Bool[Array, " rows"]
    sampling: SamplingMetadata

    @property
    def text(self) -> Text:
        return Text(self.tokens, self.length, self.live)

    def followed_by(self, tokens: Int[Array, "rows count"]) -> Int[Array, "rows capacity"]:
        rows, count = tokens.shape
        where = jnp.arange(rows)[:, None], self.length[:, None] + jnp.arange(count)
        return self.tokens.at[where].set(tokens, unique_indices=True)


class Proposal(NamedTuple):
    # How many of its drafts the target is to read.
    verified: Int[Array, " rows"]
    drafts: Int[Array, "rows k"]
    confidence: Float[Array, "rows k"]


class PrefillOutput(NamedTuple):
    """Only a guided pass has log probabilities."""

    first_token: Int[Array, " rows"]
    first_logprobs: Logprobs | None = None
    # [rows, chunk]: of the token that follows each one read.
    prompt_logprobs: Logprobs | None = None


class StepOutput(NamedTuple):
    """Of one step, or with a leading axis of several. Unused places hold `NO_TOKEN`."""

    tokens: Int[Array, "*steps rows k+1"]
    # How many of its drafts the target read.
    verified: Int[Array, "*steps rows"]
    drafts: Int[Array, "*steps rows k"]
    confidence: Float[Array, "*steps rows k"]


class CacheState(NamedTuple):
    """What the models remember of each slot. It stays on the device and is updated in place.

    Nothing is ever rolled back. A KV cache's entries past a row's length are stale, and get
    overwritten. A recurrent state takes in accepted tokens only.
    """

    target: tuple[LayerCache, ...]
    drafter: PyTree

    @property
    def slots(self) -> int:
        return len(jax.tree.leaves(self.target)[0])

    def view(self, batch: BatchState) -> "CacheState":
        """The batch's part. KV caches are addressed, not copied."""
        if len(batch.slot) == self.slots:
            return self
        return jax.tree.map(
            lambda x: x.replace(slots=batch.slot) if _is_cache(x) else x[batch.slot],
            self,
            is_leaf=_is_cache,
        )

    def merge(self, view: "CacheState", batch: BatchState) -> "CacheState":
        """Takes back an updated view, for the rows that were live when it was taken."""
        is_whole, capacity = len(batch.slot) == self.slots, batch.tokens.shape[1]

        def merge(whole: PyTree, part: PyTree) -> PyTree:
            if _is_cache(part):
                return part.replace(slots=None)
            if is_whole and part.ndim > 2 and part.shape[1] == capacity:
                return part  # As in a KV cache, an idle row only wrote entries that are stale.
            return whole.at[jnp.where(batch.live, batch.slot, self.slots)].set(part, mode="drop")

        merged = jax.tree.map(merge, self, view, is_leaf=_is_cache)
        # The target leaves idle rows as they were, so its whole state needs no second copy.
        return merged._replace(target=view.target) if is_whole else merged

    def copy_slot(self, source: Int[Array, ""], target: Int[Array, ""]) -> "CacheState":
        return jax.tree.map(lambda x: x.at[target].set(x[source]), self)

    def clear_slot(self, slot: Int[Array, ""]) -> "CacheState":
        return jax.tree.map(lambda x: x.at[slot].set(0, mode="drop"), self)


def _is_cache(x: PyTree) -> bool:
    return isinstance(x, KVCache)
