"""The small layers that the target model and the drafters are built from."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from specformer_jax.models.compute import Compute
from specformer_jax.models.mesh import MODEL
from specformer_jax.ops import Activation


def weight(module: nn.Module, name: str, init: Callable[..., Array], *shape: int) -> Array:
    """`module.param` without its shape check, since weights may be packed or sharded."""
    if module.has_variable("params", name):
        return module.get_variable("params", name)
    return module.param(name, init, shape)


def as_table(stored: Float[np.ndarray, "vocabulary width"]) -> np.ndarray:
    """XLA would widen a whole bfloat16 table at each lookup on a CPU, so it is kept as bits."""
    return stored.view(np.uint16) if stored.dtype == jnp.bfloat16 else stored.astype(np.float32)


class Dense(nn.Module):
    features: int
    compute: Compute
    use_bias: bool = False
    # Whether each shard holds a part of the input, and so only a part of the sum.
    split_input: bool = False
    kernel_init: Callable[..., Array] = nn.initializers.normal(0.02)

    @nn.compact
    def __call__(self, x: Float[Array, "*rows in"]) -> Float[Array, "*rows out"]:
        kernel = weight(self, "kernel", self.kernel_init, x.shape[-1], self.features)
        dtype = self.compute.dtype
        y = self.compute.backend.linear(x.astype(dtype), kernel, dtype)
        if self.split_input and self.compute.shards > 1:
            y = lax.psum(y, MODEL)
        if self.use_bias:
            y += weight(self, "bias", nn.initializers.zeros, self.features).astype(dtype)
        return y


class RMSNorm(nn.Module):
    """Normalises the last axis. With `axes=2`, each group before it has its own scale."""

    epsilon: float
    compute: Compute
    axes: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
        scale = weight(self, "scale", nn.initializers.ones, *x.shape[-self.axes :])
        return self.compute.backend.rms_norm(x, scale, self.epsilon)


class SwiGLU(nn.Module):
    features: int
    hidden: int
    compute: Compute
    use_bias: bool = False
    activation: Activation = "silu"

    @nn.compact
    def __call__(self, x: Float[Array, "*rows in"]) -> Float[Array, "*rows out"]:
        gate_up = Dense(2 * self.hidden, self.compute, self.use_bias, name="gate_up")
        down = Dense(self.features, self.compute, self.use_bias, split_input=True, name="down")
        return down(self.compute.backend.swiglu(gate_up(x), self.activation))
