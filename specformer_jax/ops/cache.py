"""A key-value cache."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int


@struct.dataclass
class KVCache:
    """One layer's keys and values. The axes after the first are the back end's choice.

    `slots` says where each row of the batch lives, so that a narrow batch can work on a wide
    cache without copying it. None means that row `i` is slot `i`.
    """

    keys: Float[Array, "slot ..."]
    values: Float[Array, "slot ..."]
    slots: Int[Array, " batch"] | None = None

    def slot_of_each_row(self) -> Int[Array, " batch"]:
        return jnp.arange(len(self.keys), dtype=jnp.int32) if self.slots is None else self.slots
