"""Caches with an entry for each token. They lie in pages, which a table gives to each row."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, PyTree, Shaped

from specformer_jax.ops.flat_batch import AttentionMetadata

# Stands wherever a row has no page. It reads as zeros, and what is written to it is dropped.
NULL_PAGE = 0
_OUT_OF_BOUNDS = 2**30

PageTable = Int[Array, "rows width"]


class CacheShape(NamedTuple):
    """Each count includes the null block."""

    pages: int
    # For layers with a sliding window, which give their old pages back.
    window_pages: int
    # For what is kept once for each sequence, such as a recurrent state.
    slots: int


class Paged(struct.PyTreeNode, kw_only=True):
    """The first axis of its arrays is the page. It has a `table` only during a call."""

    page_size: int = struct.field(pytree_node=False)
    is_windowed: bool = struct.field(pytree_node=False, default=False)
    table: PageTable | None = None

    @property
    def page_table(self) -> PageTable:
        assert self.table is not None, "Give the cache its tables first: see `with_tables`."
        return self.table

    def pages_at(self, index: Int[Array, "rows count"]) -> Int[Array, "rows count"]:
        """The page of each of these positions."""
        return jnp.take_along_axis(
            self.page_table, index // self.page_size, axis=1, mode="fill", fill_value=NULL_PAGE
        )

    def scatter(
        self,
        stored: Shaped[Array, "page position ..."],
        new: Shaped[Array, "rows time ..."],
        metadata: AttentionMetadata,
    ) -> Shaped[Array, "page position ..."]:
        """Writes each row's tokens, and none of its padding."""
        pages = jnp.where(metadata.is_token, self.pages_at(metadata.index), NULL_PAGE)
        where = writable(pages), metadata.index % self.page_size
        return stored.at[where].set(new, mode="drop", unique_indices=True)


class KVCache(Paged, kw_only=True):
    """One layer's keys and values. The axes after the first are the back end's choice."""

    keys: Float[Array, "page ..."]
    values: Float[Array, "page ..."]


class TokenCache(Paged, kw_only=True):
    """Whatever else a drafter keeps for each token."""

    entries: Shaped[Array, "page position ..."]

    def write(self, new: Shaped[Array, "tokens ..."], metadata: AttentionMetadata) -> Self:
        return self.replace(entries=self.scatter(self.entries, metadata.to_rows(new), metadata))

    def read(self, index: Int[Array, "rows count"]) -> Shaped[Array, "rows count ..."]:
        return self.entries[self.pages_at(index), index % self.page_size]


def writable(pages: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """For a scatter that drops what is out of bounds."""
    return jnp.where(pages == NULL_PAGE, _OUT_OF_BOUNDS, pages)


def is_paged(node: PyTree) -> bool:
    return isinstance(node, Paged)


def with_tables(state: PyTree, table: PageTable | None, window_table: PageTable | None) -> PyTree:
    def give(node: PyTree) -> PyTree:
        if not is_paged(node):
            return node
        return node.replace(table=window_table if node.is_windowed else table)

    return jax.tree.map(give, state, is_leaf=is_paged)


def consecutive_pages(rows: int, length: int, page_size: int) -> tuple[CacheShape, PageTable]:
    """For passes outside the engine: a pool in which each row simply has `length` positions."""
    width = -(-length // page_size)
    table = 1 + jnp.arange(rows * width, dtype=jnp.int32).reshape(rows, width)
    return CacheShape(1 + table.size, 1 + table.size, rows), table
