"""Brings a target model's hidden states, whose sizes differ by orders of magnitude, to one size."""

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from specformer_jax.models.layers.basic import weight

Groups = Float[Array, "*rows groups width"]


class Standardise(nn.Module):
    """Gives each group zero mean and unit size, by statistics that training leaves alone.

    It is only a better start for the linear layer that follows. Without `centres` it scales by a
    power of two, which that layer's weights can absorb with no rounding.
    """

    centres: bool = True

    @nn.compact
    def fit(self, x: Float[Array, "time groups width"], wanted: Bool[Array, " time"]) -> None:
        """Does nothing once the statistics exist."""

        def average(y: Array) -> Array:
            return jnp.mean(y, axis=0, dtype=jnp.float32, where=wanted[:, None, None])

        def scale(*_: object) -> Array:
            exact = lax.rsqrt(average((x - mean) ** 2).mean(axis=-1) + 1e-8)
            return exact if self.centres else jnp.ldexp(1.0, jnp.rint(jnp.log2(exact)).astype(int))

        mean = weight(self, "mean", lambda *_: average(x)) if self.centres else jnp.float32(0)
        weight(self, "scale", scale)

    def __call__(self, x: Groups) -> Groups:
        mean, scale = self._statistics()
        return ((x - mean) * scale).astype(x.dtype)

    def undo(self, x: Groups) -> Groups:
        mean, scale = self._statistics()
        return (x / scale + mean).astype(x.dtype)

    def _statistics(self) -> tuple[Array, Array]:
        stored = lax.stop_gradient(self.variables["params"])
        return stored.get("mean", 0), stored["scale"][:, None]
