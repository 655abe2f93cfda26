"""The decoder shared by Llama, Qwen2 and Qwen3."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from specformer_jax.models.config import ModelConfig
from specformer_jax.models.layers import Attention, Compute, RMSNorm, SwiGLU, new_cache
from specformer_jax.models.mesh import MODEL
from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import KVCache, Rotation, Span, rotation_at
from specformer_jax.ops.cpu.backend import CpuBackend, LayerWeights

States = Float[Array, "batch time width"]


class Pass(NamedTuple):
    final: States
    taps: Float[Array, "batch time taps width"]
    caches: tuple[KVCache, ...]


class DecoderLayer(nn.Module):
    """The CPU kernels have their own copy of this, in ops/cpu/layer.h. Change both."""

    config: ModelConfig
    compute: Compute

    @nn.compact
    def __call__(
        self, x: States, rotation: Rotation, cache: KVCache, span: Span
    ) -> tuple[States, KVCache]:
        config, compute = self.config, self.compute
        norm = partial(RMSNorm, config.norm_epsilon, compute)
        attention = Attention(config, compute, name="attention")
        mlp = SwiGLU(config.width, config.mlp_width, compute, config.mlp_bias, name="mlp")
        attended, cache = attention(norm(name="attention_norm")(x), rotation, cache, span)
        x += attended
        return x + mlp(norm(name="mlp_norm")(x)), cache


# Under its own jit a layer is traced once, not once for each of the model's layers.
@partial(jax.jit, static_argnums=0)
def _apply_layer(layer: DecoderLayer, params: PyTree, *inputs: PyTree) -> PyTree:
    backend = layer.compute.backend
    if isinstance(backend, CpuBackend):
        return backend.decoder_layer(_for_one_call(params), layer.config.norm_epsilon, *inputs)
    return layer.apply({"params": params}, *inputs)


def _for_one_call(params: PyTree) -> LayerWeights:
    attention, mlp = params["attention"], params["mlp"]
    denses = [attention["qkv"], attention["out"], mlp["gate_up"], mlp["down"]]
    norms = [params["attention_norm"], params["mlp_norm"]]
    norms += [attention.get("query_norm", {}), attention.get("key_norm", {})]
    return LayerWeights(
        matrices=[dense["kernel"] for dense in denses],
        biases=[dense.get("bias") for dense in denses],
        scales=[norm.get("scale") for norm in norms],
    )


class Transformer(nn.Module):
    """Its weights are always loaded, never initialised: `weights.py` lists them."""

    config: ModelConfig
    compute: Compute

    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "batch time"],
        caches: tuple[KVCache, ...],
        span: Span,
        taps: tuple[int, ...] = (),
    ) -> Pass:
        """Tap 0 is the embedding, tap `i` the output of layer `i`; the last is after the norm."""
        config, params = self.config, self.variables["params"]
        rotation = rotation_at(span.index - span.first, config.rope_frequencies())
        layer = DecoderLayer(config, self.compute, parent=None)
        states = [self.compute.backend.embed(params["embedding"], tokens, self.compute.dtype)]
        written = []
        for i, cache in enumerate(caches):
            x, cache = _apply_layer(layer, params[f"layer_{i}"], states[-1], rotation, cache, span)
            states.append(x)
            written.append(cache)
        final = states[-1] = RMSNorm(config.norm_epsilon, self.compute, name="norm")(states[-1])
        tapped = (
            jnp.stack([states[i] for i in taps], axis=2) if taps else final[:, :, None][:, :, :0]
        )
        return Pass(final, tapped, tuple(written))

    def logits(self, final: Float[Array, "*rows width"]) -> Logits:
        kernel = self.variables["params"]["lm_head"]["kernel"]
        values = self.compute.backend.linear(final, kernel, jnp.float32)
        tokens = jnp.arange(values.shape[-1])
        if self.compute.shards == 1:
            return Logits(values, tokens)
        tokens += lax.axis_index(MODEL) * len(tokens)
        return Logits(jnp.where(tokens < self.config.vocab_size, values, -jnp.inf), tokens, MODEL)

    @nn.nowrap
    def new_caches(self, slots: int, length: int) -> tuple[KVCache, ...]:
        config = self.config
        return tuple(new_cache(config, self.compute, slots, length) for _ in range(config.layers))
