"""Gumbel noise that depends on a row's seed, the position and the token, and on nothing else.

`argmax(logits + noise)` is a sample of `softmax(logits)`. The drafter adds the same noise to its
own logits, so it often draws the same token, and no draft can change what is drawn (Daliri et
al., arXiv:2408.07978).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

_GOLDEN = np.uint32(0x9E3779B9)
_BELOW_ONE = 1 - 2.0**-24


@jax.jit  # Traced once, for a quicker start.
def _mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: each input bit flips half of the output bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def noise_key(
    seed: UInt32[Array, "*#rows 2"], position: Int[Array, "*#rows"]
) -> UInt32[Array, "*rows 2"]:
    low, high, place = seed[..., 0], seed[..., 1], position.astype(jnp.uint32)
    inner = _mix(_mix(_mix(low + _GOLDEN) + high) + place)
    return jnp.stack([inner, _mix(_mix(_mix(place - _GOLDEN) + high) + low)], axis=-1)


def gumbel(
    seed: UInt32[Array, "*#rows 2"], position: Int[Array, "*#rows"], tokens: Int[Array, "*#rows n"]
) -> Float[Array, "*rows n"]:
    inner, outer = jnp.split(noise_key(seed, position), 2, axis=-1)
    bits = _mix(_mix(tokens.astype(jnp.uint32) * _GOLDEN + inner) ^ outer)
    uniform = jnp.minimum(((bits >> 1).astype(jnp.int32) + 0.5) * 2.0**-31, _BELOW_ONE)
    # Large noise comes from small draws, where floats are dense, so rare tokens keep their odds.
    return -jnp.log(-jnp.log1p(-uniform))
