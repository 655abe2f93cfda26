"""The gated delta rule in its chunked form (Yang et al., arXiv:2412.06464).

For each token and head: S <- alpha S; u = beta (v - S'k); S <- S + k u'; o = S'q. All is float32.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from specformer_jax.ops.attention.xla import EXACT

CHUNK = 64

State = Float[Array, "rows heads key_dim value_dim"]
Keys = Float[Array, "rows heads time key_dim"]
Values = Float[Array, "rows heads time value_dim"]
Gates = Float[Array, "rows heads time"]
Square = Float[Array, "rows heads time time"]

_product = partial(jnp.einsum, precision=EXACT)


class Updates(NamedTuple):
    """What each token does to the state."""

    keys: Keys
    values: Values
    log_alpha: Gates

    def only(self, kept: Bool[Array, "rows time"]) -> "Updates":
        """The other tokens leave the state as it is, even if theirs are not finite."""
        return Updates._make(
            jnp.where(jnp.expand_dims(kept[:, None], range(3, x.ndim)), x, 0) for x in self
        )

    def applied_to(self, state: State) -> State:
        # Summed from the end, since the difference of two long sums would lose the short ones.
        until_end = lax.cumsum(jnp.pad(self.log_alpha, [(0, 0), (0, 0), (0, 1)]), 2, reverse=True)
        fade = jnp.exp(until_end)[..., None]
        added = _product("rhtk,rhtv->rhkv", self.keys * fade[:, :, 1:], self.values)
        return state * fade[:, :, :1] + added


def delta_rule(
    state: State, queries: Keys, keys: Keys, values: Values, log_alpha: Gates, beta: Gates
) -> tuple[Values, Updates]:
    """Each token's output. The state is left to the caller, who may keep only the first tokens."""
    inputs, time = (queries, keys, values, log_alpha, beta), beta.shape[-1]
    if time <= CHUNK:
        return _chunk(state, *inputs)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, -time % CHUNK * (axis == 2)) for axis in range(x.ndim)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, CHUNK, *x.shape[3:]), 2, 0)

    def join(x: Array) -> Array:
        return jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, *x.shape[4:])[:, :, :time]

    def advance(state: State, chunk: tuple[Array, ...]) -> tuple[State, tuple[Values, Updates]]:
        outputs, updates = _chunk(state, *chunk)
        return updates.applied_to(state), (outputs, updates)

    return jax.tree.map(join, lax.scan(advance, state, jax.tree.map(split, inputs))[1])


def _chunk(
    state: State, queries: Keys, keys: Keys, values: Values, log_alpha: Gates, beta: Gates
) -> tuple[Values, Updates]:
    """Each update depends linearly on those before it, so one triangular solve gives them all."""
    time = beta.shape[-1]
    earlier = jnp.tri(time, k=-1, dtype=bool)
    # How much is left at token `t` of token `s`'s update, and of the state.
    between = jnp.exp(jnp.cumsum(jnp.where(earlier, log_alpha[..., None], 0), axis=-2))
    between *= jnp.tri(time)
    since_start = jnp.exp(jnp.cumsum(log_alpha, axis=-1))[..., None]

    both = _product("rhtk,rhkv->rhtv", jnp.concatenate([keys, queries], axis=2), state)
    recalled, read = jnp.split(both, 2, axis=2)
    updates = beta[..., None] * (values - since_start * recalled)
    if time > 1:
        overlap = beta[..., None] * between * _product("rhtk,rhsk->rhts", keys, keys)
        updates = _product("rhts,rhsv->rhtv", _unit_lower_inverse(overlap), updates)
    scores = between * _product("rhtk,rhsk->rhts", queries, keys)
    outputs = since_start * read + _product("rhts,rhsv->rhtv", scores, updates)
    return outputs, Updates(keys, updates, log_alpha)


def _unit_lower_inverse(matrix: Square) -> Square:
    """Of the part below the diagonal plus the identity, by forward substitution in blocks.

    Each round joins the inverses of neighbouring blocks on the diagonal. `triangular_solve` would
    call LAPACK on a CPU, where it waits for XLA's threads, so that two at once can deadlock.
    """
    time = matrix.shape[-1]
    row, column = np.indices((time, time))

    def corners(size: int) -> Square:
        is_corner = (row // size % 2 == 1) & (column // size == row // size - 1)
        return jnp.where(is_corner, matrix, 0)

    inverse = jnp.eye(time) - corners(1)
    for level in range(1, (time - 1).bit_length()):
        right = _product("rhts,rhsu->rhtu", corners(2**level), inverse)
        inverse -= _product("rhts,rhsu->rhtu", inverse, right)
    return inverse
