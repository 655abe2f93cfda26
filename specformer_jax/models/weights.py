"""The table of a model's weights: where each is stored, how it is fused and how it is sharded."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from specformer_jax.models.checkpoint import EMBEDDING, LM_HEAD, Checkpoint, Shape
from specformer_jax.models.compute import Compute
from specformer_jax.models.config import LayerSpec, ModelConfig
from specformer_jax.models.layers.basic import as_table
from specformer_jax.models.mesh import MODEL


@dataclass(frozen=True)
class Weight:
    """One parameter: stored tensors ([out, in] or [out]) joined along `out`, shard by shard."""

    path: str
    tensors: dict[str, Shape]
    # The side that the model axis splits. None: every device holds the whole.
    split: Literal["out", "in"] | None = None

    @property
    def is_kernel(self) -> bool:
        return self.path.endswith("kernel")

    @property
    def stored_spec(self) -> P:
        return {"out": P(MODEL), "in": P(None, MODEL), None: P()}[self.split]

    @property
    def spec(self) -> P:
        """The sharding once loaded, when kernels are [in, out]."""
        if self.is_kernel and self.split:
            return P(None, MODEL) if self.split == "out" else P(MODEL)
        return self.stored_spec

    def stored_shape(self, shards: int) -> Shape:
        parts = shards if self.split == "out" else 1
        rows = sum(-(-shape[0] // parts) for shape in self.tensors.values()) * parts
        return (rows, *next(iter(self.tensors.values()))[1:])

    def read_shard(self, checkpoint: Checkpoint, shard: int, shards: int) -> np.ndarray:
        axis = 1 if self.split == "in" else 0
        pieces = []
        for name, shape in self.tensors.items():
            size = -(-shape[axis] // shards)
            span = slice(shard * size, min((shard + 1) * size, shape[axis]))
            piece = checkpoint.read(name, shape, (*[slice(None)] * axis, span))
            if missing := size - piece.shape[axis]:  # Only a vocabulary may divide unevenly.
                piece = np.pad(piece, [(0, missing), (0, 0)])
            pieces.append(piece)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def weight_table(config: ModelConfig) -> list[Weight]:
    table_shape = (config.vocab_size, config.width)
    return [
        Weight("embedding", {EMBEDDING: table_shape}),
        *(weight for i, spec in enumerate(config.layers) for weight in _layer_weights(spec, i)),
        Weight("norm/scale", {"model.norm.weight": (config.width,)}),
        Weight("lm_head/kernel", {EMBEDDING if config.tied else LM_HEAD: table_shape}, "out"),
    ]


def _layer_weights(spec: LayerSpec, layer: int) -> Iterator[Weight]:
    ours, theirs = f"layer_{layer}", f"model.layers.{layer}"
    width, hidden = spec.width, spec.mlp_width
    q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    linears: list[tuple[str, str, dict[str, int], int, Literal["out", "in"], bool]] = [
        ("attention/qkv", "self_attn", {"q": q, "k": kv, "v": kv}, width, "out", spec.qkv_bias),
        ("attention/out", "self_attn", {"o": width}, q, "in", spec.out_bias),
        ("mlp/gate_up", "mlp", {"gate": hidden, "up": hidden}, width, "out", spec.mlp_bias),
        ("mlp/down", "mlp", {"down": width}, hidden, "in", spec.mlp_bias),
    ]
    for path, block, outputs, inputs, split, has_bias in linears:
        sizes = {f"{theirs}.{block}.{name}_proj": size for name, size in outputs.items()}
        kernels: dict[str, Shape] = {f"{name}.weight": (n, inputs) for name, n in sizes.items()}
        yield Weight(f"{ours}/{path}/kernel", kernels, split)
        if has_bias:
            biases: dict[str, Shape] = {f"{name}.bias": (n,) for name, n in sizes.items()}
            yield Weight(f"{ours}/{path}/bias", biases, "out" if split == "out" else None)
    norms = [("attention_norm", "input_layernorm", width)]
    norms += [("mlp_norm", "post_attention_layernorm", width)]
    if spec.qk_norm:
        norms += [("attention/query_norm", "self_attn.q_norm", spec.head_dim)]
        norms += [("attention/key_norm", "self_attn.k_norm", spec.head_dim)]
    for path, name, size in norms:
        yield Weight(f"{ours}/{path}/scale", {f"{theirs}.{name}.weight": (size,)})


def weight_specs(config: ModelConfig) -> PyTree[P]:
    return unflatten_dict({weight.path: weight.spec for weight in weight_table(config)}, sep="/")


def load_weights(
    checkpoint: Checkpoint, config: ModelConfig, compute: Compute, mesh: Mesh
) -> PyTree[Array]:
    """Reads only the shards that this host's devices hold, one weight at a time."""

    def load(weight: Weight) -> PyTree[Array]:
        shards = compute.shards if weight.split else 1
        shape = weight.stored_shape(shards)
        axis = 1 if weight.split == "in" else 0

        @functools.cache  # Once for all the devices of the data axis.
        def read(shard: int) -> np.ndarray:
            piece = weight.read_shard(checkpoint, shard, shards)
            if weight.is_kernel:
                return piece
            return piece.astype(jnp.float32) if piece.ndim == 1 else as_table(piece)

        def part(index: tuple[slice, ...] | None) -> np.ndarray:
            return read(((index and index[axis].start) or 0) * shards // shape[axis])

        array = jax.make_array_from_callback(shape, NamedSharding(mesh, weight.stored_spec), part)
        return compute.backend.pack(array, compute.dtype) if weight.is_kernel else array

    return unflatten_dict({weight.path: load(weight) for weight in weight_table(config)}, sep="/")
