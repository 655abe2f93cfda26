"""The verification rule: exact match with the target's own pick."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def verify(
    drafts: Int[Array, "rows k"],
    verified: Int[Array, " rows"],
    picked: Int[Array, "rows k+1"],
    ends: Bool[Array, "rows k+1"],
) -> Bool[Array, "rows k+1"]:
    """Which of the target's picks stand: the first, and each that follows accepted drafts only.

    A row's first `verified` drafts were read. `ends` marks the picks that end their row. No draft
    is ever emitted, so neither the drafts nor the choice among them can change the text.
    """
    was_read = jnp.arange(drafts.shape[1]) < verified[:, None]
    accepted = was_read & (drafts == picked[:, :-1]) & ~ends[:, :-1]
    return jnp.pad(jnp.cumprod(accepted, axis=1) > 0, [(0, 0), (1, 0)], constant_values=True)
