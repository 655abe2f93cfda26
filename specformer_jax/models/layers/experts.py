"""A mixture of experts, in the place of a layer's MLP."""

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from specformer_jax.models.compute import Compute
from specformer_jax.models.config import ExpertsSpec, LayerSpec
from specformer_jax.models.layers.basic import SwiGLU
from specformer_jax.models.mesh import MODEL
from specformer_jax.ops.experts import Router

States = Float[Array, "tokens width"]


class Experts(nn.Module):
    """A model axis splits every expert as it would a dense MLP, so all devices have equal work."""

    layer: LayerSpec
    spec: ExpertsSpec
    compute: Compute

    @nn.compact
    def __call__(self, x: States, used: Int[Array, ""] | None) -> States:
        layer, compute, params = self.layer, self.compute, self.variables["params"]
        matrices = params["gate_up"]["kernel"], params["down"]["kernel"]
        router = router_of(params, self.spec)
        y = compute.backend.mix_experts(x, x, router, *matrices, layer.activation, used)
        if compute.shards > 1:
            y = lax.psum(y, MODEL)
        if not layer.mlp_width:
            return y
        shared = SwiGLU(
            layer.width, layer.mlp_width, compute, False, layer.activation, name="shared"
        )
        gate = nn.sigmoid((x.astype(jnp.float32) * params["shared_gate"]).sum(-1, keepdims=True))
        return y + gate.astype(y.dtype) * shared(x)


def router_of(params: PyTree, spec: ExpertsSpec) -> Router:
    return Router(params["router"], spec.per_token, spec.renormalises)
