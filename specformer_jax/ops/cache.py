"""A key-value cache, and the part of it that a pass touches."""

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


@struct.dataclass
class Span:
    """Query `t` of a row stands at `start + t`, and sees the cache from `first[t]` to there."""

    start: Int[Array, " batch"]
    first: Int[Array, "batch time"]
    # How many of each row's queries matter, from the first on. A back end may skip the rest.
    wanted: Int[Array, " batch"] | None = None

    @classmethod
    def causal(cls, start: Int[Array, " batch"], time: int, window: int | None = None) -> "Span":
        span = cls(start, jnp.zeros((len(start), time), jnp.int32))
        return span if window is None else cls(start, jnp.maximum(span.index - window + 1, 0))

    @property
    def index(self) -> Int[Array, "batch time"]:
        return self.start[:, None] + jnp.arange(self.first.shape[1], dtype=jnp.int32)

    def sees(self, key_index: Int[Array, " keys"]) -> Array:
        """The attention mask, [batch, time, keys]."""
        return (self.first[..., None] <= key_index) & (key_index <= self.index[..., None])
