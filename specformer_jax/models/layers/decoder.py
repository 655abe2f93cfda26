"""One layer of a decoder: fused where the back end can, and else op by op."""

from functools import partial

import flax.linen as nn
import jax
from jaxtyping import Array, Float, PyTree

from specformer_jax.models.compute import Compute
from specformer_jax.models.config import LayerSpec
from specformer_jax.models.layers.attention import Attention
from specformer_jax.models.layers.basic import RMSNorm, SwiGLU
from specformer_jax.ops import AttentionMetadata, KVCache, LayerWeights, Rotation

States = Float[Array, "tokens width"]


class DecoderLayer(nn.Module):
    """The CPU kernels have their own copy of this, in ops/cpu/layer.h. Change both."""

    spec: LayerSpec
    compute: Compute

    @nn.compact
    def __call__(
        self, x: States, rotation: Rotation, cache: KVCache, metadata: AttentionMetadata
    ) -> tuple[States, KVCache]:
        spec, compute = self.spec, self.compute
        norm = partial(RMSNorm, spec.norm_epsilon, compute)
        attention = Attention(spec, compute, name="attention")
        mlp = SwiGLU(spec.width, spec.mlp_width, compute, spec.mlp_bias, name="mlp")
        attended, cache = attention(norm(name="attention_norm")(x), rotation, cache, metadata)
        x += attended
        return x + mlp(norm(name="mlp_norm")(x)), cache


# Under its own jit a spec is traced once, not once for each layer that has it.
@partial(jax.jit, static_argnums=(0, 1))
def apply_layer(
    spec: LayerSpec, compute: Compute, params: PyTree, *inputs: PyTree
) -> tuple[States, KVCache]:
    if (fused := compute.backend.fused_layer(_as_weights(params), spec.norm_epsilon)) is not None:
        return fused(*inputs)
    return DecoderLayer(spec, compute, parent=None).bind({"params": params})(*inputs)


def _as_weights(params: PyTree) -> LayerWeights:
    attention, mlp = params["attention"], params["mlp"]
    denses = [attention["qkv"], attention["out"], mlp["gate_up"], mlp["down"]]
    norms = [params["attention_norm"], params["mlp_norm"]]
    norms += [attention.get("query_norm", {}), attention.get("key_norm", {})]
    return LayerWeights(
        matrices=[dense["kernel"] for dense in denses],
        biases=[dense.get("bias") for dense in denses],
        scales=[norm.get("scale") for norm in norms],
    )
