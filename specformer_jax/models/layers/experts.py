"""A mixture of experts, in the place of a layer's MLP."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from specformer_jax.models.compute import Compute
from specformer_jax.models.config import ExpertsSpec, LayerSpec
from specformer_jax.models.layers.basic import RMSNorm, SwiGLU
from specformer_jax.models.mesh import MODEL
from specformer_jax.ops.experts import Router

States = Float[Array, "tokens width"]


class Experts(nn.Module):
    """A model axis splits every expert as it would a dense MLP, so all devices have equal work."""

    layer: LayerSpec
    spec: ExpertsSpec
    compute: Compute

    @nn.compact
    def __call__(self, x: States, residual: States, used: Int[Array, ""] | None) -> States:
        """`x` is the `residual` after the layer's own norm."""
        layer, norm = self.layer, partial(RMSNorm, self.layer.norm_epsilon, self.compute)
        if not layer.mlp_width:
            return self._routed(x, x, used)
        sizes = layer.width, layer.mlp_width
        shared = SwiGLU(*sizes, self.compute, activation=layer.activation, name="shared")(x)
        if self.spec.has_own_norms:
            inputs = norm(name="norm")(residual), norm(name="router_norm")(residual)
            routed = norm(name="post_norm")(self._routed(*inputs, used))
            return norm(name="shared_post_norm")(shared) + routed
        gate = x.astype(jnp.float32) * self.variables["params"]["shared_gate"]
        gate = nn.sigmoid(gate.sum(axis=-1, keepdims=True)).astype(x.dtype)
        return self._routed(x, x, used) + gate * shared

    def _routed(self, x: States, routed_by: States, used: Int[Array, ""] | None) -> States:
        params, compute = self.variables["params"], self.compute
        weights = (
            router_of(params, self.spec),
            params["gate_up"]["kernel"],
            params["down"]["kernel"],
        )
        y = compute.backend.mix_experts(x, routed_by, *weights, self.layer.activation, used)
        return lax.psum(y, MODEL) if compute.shards > 1 else y


def router_of(params: PyTree, spec: ExpertsSpec) -> Router:
    return Router(params["router"], spec.per_token, spec.renormalises, params.get("scales"))
