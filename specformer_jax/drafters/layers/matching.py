"""Finds where the end of a text has occurred before.

`matches[s]` counts the tokens up to position `s` that equal the text's last ones, so token
`s + 1` is a guess at the next.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

LONGEST_MATCH = 8
# Positions that one turn of a search reads.
BLOCK = 1024

Matches = Int[Array, "rows length"]
# The last tokens of a text and its drafts.
Tail = Int[Array, "rows longest"]


@jax.jit  # Traced once, for a quicker start.
def extend_matches(
    matches: Matches, tokens: Int[Array, "#rows length"], token: Int[Array, " rows"]
) -> Matches:
    """The matches once `token` is appended to the text."""
    before = jnp.pad(matches[:, :-1], [(0, 0), (1, 0)])
    return jnp.where(tokens == token[:, None], jnp.minimum(before + 1, LONGEST_MATCH), 0)


def find_matches(tokens: Int[Array, "#rows length"], tail: Tail) -> Matches:
    matches = jnp.zeros((len(tail), tokens.shape[1]), jnp.int32)
    for token in tail.T:
        matches = extend_matches(matches, tokens, token)
    return matches


def best_match(
    matches: Int[Array, "*rows length"], allowed: Bool[Array, "*#rows length"]
) -> tuple[Int[Array, "*rows"], Int[Array, "*rows"]]:
    """The position and length of the longest match, and the latest among equals."""
    length = matches.shape[-1]
    rank = jnp.where(allowed, matches * length + jnp.arange(length), 0).max(axis=-1)
    return rank % length, rank // length


def followed_by(tail: Tail, token: Int[Array, " rows"]) -> Tail:
    return jnp.hstack([tail[:, 1:], token[:, None]])


def matches_from(
    tokens: Int[Array, "rows capacity"], tail: Tail, start: Int[Array, " rows"], count: int
) -> Int[Array, "rows count"]:
    """Those of `count` positions from `start`, which is all that it reads of the text."""
    before = LONGEST_MATCH - 1
    index = start[:, None] + jnp.arange(-before, count)
    span = jnp.where(index >= 0, jnp.take_along_axis(tokens, index, axis=1, mode="clip"), -1)
    return find_matches(span, tail)[:, before:]


def longest_match(
    tokens: Int[Array, "rows capacity"],
    tail: Tail,
    start: Int[Array, " rows"],
    end: Int[Array, " rows"],
    near: Int[Array, " rows"],
) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
    """The position from `start` to `end` that follows the most of the tail, and how much that is.

    Among equals it is the nearest to `near`. Its cost follows that span, and not the capacity.
    """
    capacity, longest = tokens.shape[1], tail.shape[1]
    block = min(BLOCK, capacity)
    # Blocks overlap, so that every match lies whole in one of them.
    stride = block - longest if block < capacity else block
    # One number ranks a position by its length, then by its nearness, then by its side.
    ranks = 4 * capacity

    def search_block(i: Array, best: Int[Array, " rows"]) -> Int[Array, " rows"]:
        first = (start - longest + i * stride).clip(0, capacity - block)
        span = jax.vmap(lambda row, at: lax.dynamic_slice_in_dim(row, at, block))(tokens, first)
        span = jnp.pad(span, [(0, 0), (longest, 0)], constant_values=-1)

        def extend(j: Array, length: Int[Array, "rows block"]) -> Int[Array, "rows block"]:
            is_equal = lax.dynamic_slice_in_dim(span, j, block, axis=1) == tail[:, j, None]
            return jnp.where(is_equal, length + 1, 0)

        length = lax.fori_loop(
            0, longest, extend, jnp.zeros((len(span), block), jnp.int32), unroll=True
        )
        position = first[:, None] + jnp.arange(block)
        distance = 2 * abs(position - near[:, None]) + (position < near[:, None])
        is_allowed = (start[:, None] <= position) & (position < end[:, None])
        rank = jnp.where(is_allowed, length * ranks + ranks - 1 - distance, 0)
        return jnp.maximum(best, rank.max(axis=1))

    best = lax.fori_loop(0, -(-(end - start).max() // stride), search_block, jnp.zeros_like(start))
    distance, is_before = divmod(ranks - 1 - best % ranks, 2)
    return near + jnp.where(is_before, -distance, distance), best // ranks
