"""Finds where the end of a text has occurred before.

`matches[s]` counts the tokens up to position `s` that equal the text's last ones, so token
`s + 1` is a guess at the next.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

LONGEST_MATCH = 8

Matches = Int[Array, "rows length"]


@jax.jit  # Traced once, for a quicker start.
def extend_matches(
    matches: Matches, tokens: Int[Array, "#rows length"], token: Int[Array, " rows"]
) -> Matches:
    """The matches once `token` is appended to the text."""
    before = jnp.pad(matches[:, :-1], [(0, 0), (1, 0)])
    return jnp.where(tokens == token[:, None], jnp.minimum(before + 1, LONGEST_MATCH), 0)


def find_matches(tokens: Int[Array, "#rows length"], tail: Int[Array, "rows longest"]) -> Matches:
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
