"""The table of a model's weights: where each is stored, how it is fused and how it is sharded."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from specformer_jax.models.checkpoint import EMBEDDING, LM_HEAD, Checkpoint, Factors, Shape
from specformer_jax.models.config import DeltaNetSpec, ExpertsSpec, LayerSpec, ModelConfig
from specformer_jax.models.layers.basic import as_table
from specformer_jax.models.mesh import MODEL
from specformer_jax.ops.quantized import Quantized
from specformer_jax.platform.host_arrays import concatenate

# A shard's part of one stored matrix.
Piece = Quantized | np.ndarray


@dataclass(frozen=True)
class Weight:
    """One parameter: stored tensors ([out, in] or [out]) joined along `out`, shard by shard."""

    path: str
    tensors: dict[str, Shape]
    # The side that the model axis splits. None: every device holds the whole.
    split: Literal["out", "in"] | None = None
    # The first tensor may itself be several, each of which is split alone.
    sections: tuple[int, ...] = ()
    # A norm's scale is `gain * (offset + stored)`.
    offset: float = 0.0
    gain: float = 1.0
    # How many experts a matrix holds, one below the other, and how many of them a token uses.
    experts: ExpertsSpec | None = None
    # The tensors after the first are keys and values, and split into at most so many parts.
    kv_heads: int | None = None

    @property
    def is_kernel(self) -> bool:
        return self.path.endswith("kernel")

    @property
    def is_lm_head(self) -> bool:
        return self.path == "lm_head/kernel"

    @property
    def is_table(self) -> bool:
        return self.path.endswith("embedding")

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
        shapes = list(self.tensors.values())
        rows = sum(-(-shape[0] // self._count_parts(i, parts)) for i, shape in enumerate(shapes))
        return (rows * parts, *shapes[0][1:])

    def read_shard(self, checkpoint: Checkpoint, shard: int, shards: int) -> np.ndarray:
        """A matrix comes in its stored type, a table by `as_table`, and all else in float32."""
        axis = 1 if self.split == "in" else 0
        pieces = [
            _padded(checkpoint.read(name, self.tensors[name], part), axis, size)
            for name, part, size in self._parts(shard, shards)
        ]
        whole = concatenate(pieces)
        if self.is_kernel:
            return whole
        if self.is_table:
            return as_table(whole)
        if factors := self.read_factors(checkpoint, shard, shards):  # float32 can take them in.
            whole = whole.astype(np.float32) + factors.b @ factors.a
        return (whole.astype(np.float32) + self.offset) * self.gain

    def is_quantized_in(self, checkpoint: Checkpoint) -> bool:
        """Whether any of its tensors stays packed."""
        return (self.is_kernel or self.is_table) and any(
            checkpoint.read_quantized(name, shape, slice(0, 1))
            for name, shape in self.tensors.items()
        )

    def read_pieces(self, checkpoint: Checkpoint, shard: int, shards: int) -> list[Piece]:
        """`read_shard` of a matrix, with its tensors left apart, and quantised ones left so."""

        def read(name: str, part: tuple[slice, ...], size: int) -> Piece:
            shape, by_inputs = self.tensors[name], self.split == "in"
            if packed := checkpoint.read_quantized(name, shape, part[0]):
                return packed.input_shard(shard, shards) if by_inputs else packed.padded(size)
            return _padded(checkpoint.read(name, shape, part), int(by_inputs), size)

        return list(itertools.starmap(read, self._parts(shard, shards)))

    def read_factors(self, checkpoint: Checkpoint, shard: int, shards: int) -> Factors | None:
        """A LoRA's update of a shard. Fused tensors keep their own ranks, side by side."""
        found = {name: factors for name in self.tensors if (factors := checkpoint.factors(name))}
        if not found:
            return None
        a = np.concatenate([factors.a for factors in found.values()])
        if self.split == "in":
            [(name, (_, inputs), _)] = self._parts(shard, shards)
            return Factors(a[:, inputs], found[name].b)
        pieces = []
        for name, part, size in self._parts(shard, shards):
            blocks = [
                _padded(b[part], 0, size)
                if owner == name
                else np.zeros_like(b, shape=(size, len(a)))
                for owner, (a, b) in found.items()
            ]
            pieces.append(np.hstack(blocks))
        return Factors(a, np.concatenate(pieces))

    def _parts(self, shard: int, shards: int) -> Iterator[tuple[str, tuple[slice, ...], int]]:
        """Each piece of a shard: its tensor, where it lies in that, and its padded size."""
        axis = 1 if self.split == "in" else 0
        for i, (name, shape) in enumerate(self.tensors.items()):
            sections = self.sections if self.sections and i == 0 else (shape[axis],)
            parts = self._count_parts(i, shards)
            for section, end in zip(sections, itertools.accumulate(sections), strict=True):
                size = -(-section // parts)
                start = end - section + shard * parts // shards * size
                yield name, (*[slice(None)] * axis, slice(start, min(start + size, end))), size

    def _count_parts(self, tensor: int, shards: int) -> int:
        """Where they are fewer than the shards, neighbouring shards hold the same."""
        return min(shards, self.kv_heads) if tensor and self.kv_heads else shards


def _padded(piece: np.ndarray, axis: int, size: int) -> np.ndarray:
    """Only a vocabulary may divide unevenly."""
    missing = size - piece.shape[axis]
    return np.pad(piece, [(0, missing), (0, 0)]) if missing else piece


def weight_table(config: ModelConfig) -> list[Weight]:
    table_shape = (config.vocab_size, config.width)
    return [
        Weight("embedding", {EMBEDDING: table_shape}),
        *_per_layer_embeddings(config),
        *(
            weight
            for i, spec in enumerate(config.layers)
            for weight in layer_weights(spec, f"layer_{i}", f"model.layers.{i}")
        ),
        norm_weight(config.layers[-1], "norm", "model.norm", gain=config.logit_scale),
        Weight("lm_head/kernel", {EMBEDDING if config.tied else LM_HEAD: table_shape}, "out"),
    ]


def tensor_shapes(config: ModelConfig) -> dict[str, Shape]:
    return {
        name: shape for weight in weight_table(config) for name, shape in weight.tensors.items()
    }


def layer_weights(spec: LayerSpec, ours: str, theirs: str) -> Iterator[Weight]:
    """Their order feeds the model's fingerprint."""
    if spec.delta_net:
        yield from _delta_net(spec.delta_net, spec.width, ours, f"{theirs}.linear_attn")
    else:
        yield from _attention(spec, f"{ours}/attention", f"{theirs}.self_attn")
    if spec.experts and spec.experts.has_own_norms:
        yield from _experts_with_norms(spec, spec.experts, f"{ours}/experts", theirs)
    elif spec.experts:
        yield from _experts(spec, spec.experts, f"{ours}/experts", f"{theirs}.mlp")
    else:
        yield from _mlp(spec, f"{ours}/mlp", [f"{theirs}.mlp"], spec.mlp_width)
    norms = {"attention": "input", "mlp": "post_attention"}
    if spec.post_norms:
        norms |= {"attention_post": "post_attention", "mlp": "pre_feedforward"}
        norms |= {"mlp_post": "post_feedforward"}
    for path, name in norms.items():
        yield norm_weight(spec, f"{ours}/{path}_norm", f"{theirs}.{name}_layernorm")
    if narrow := spec.per_layer_width:
        gate, out = f"{theirs}.per_layer_input_gate.weight", f"{theirs}.per_layer_projection.weight"
        yield Weight(f"{ours}/per_layer_gate/kernel", {gate: (narrow, spec.width)})
        yield Weight(f"{ours}/per_layer_out/kernel", {out: (spec.width, narrow)})
        yield norm_weight(spec, f"{ours}/per_layer_norm", f"{theirs}.post_per_layer_input_norm")
    if spec.scales_output:
        yield Weight(f"{ours}/output_scale", {f"{theirs}.layer_scalar": (1,)})


def norm_weight(
    spec: LayerSpec, ours: str, theirs: str, size: int | None = None, gain: float = 1.0
) -> Weight:
    tensors: dict[str, Shape] = {f"{theirs}.weight": (size or spec.width,)}
    return Weight(f"{ours}/scale", tensors, offset=float(spec.zero_centred_norms), gain=gain)


def _per_layer_embeddings(config: ModelConfig) -> Iterator[Weight]:
    spec = config.layers[0]
    if size := len(config.layers) * spec.per_layer_width:
        table, kernel = "model.embed_tokens_per_layer", "model.per_layer_model_projection"
        yield Weight("per_layer/embedding", {f"{table}.weight": (config.vocab_size, size)})
        yield Weight("per_layer/kernel", {f"{kernel}.weight": (size, config.width)})
        norm = "model.per_layer_projection_norm"
        yield norm_weight(spec, "per_layer/norm", norm, spec.per_layer_width)


def _attention(spec: LayerSpec, ours: str, theirs: str) -> Iterator[Weight]:
    dim = spec.head_dim
    q, kv = spec.heads * dim, spec.kv_heads * dim
    sizes = {"q": q * (1 + spec.output_gate), **dict.fromkeys(spec.kv_projections, kv)}
    qkv = {f"{theirs}.{name}_proj": size for name, size in sizes.items()}
    for weight in _linear(f"{ours}/qkv", qkv, spec.width, "out", spec.qkv_bias):
        yield replace(weight, kv_heads=spec.kv_heads)
    yield from _linear(f"{ours}/out", {f"{theirs}.o_proj": spec.width}, q, "in", spec.out_bias)
    if spec.qk_norm:
        yield norm_weight(spec, f"{ours}/query_norm", f"{theirs}.q_norm", dim, spec.query_gain)
    if spec.qk_norm and spec.kv_projections:
        yield norm_weight(spec, f"{ours}/key_norm", f"{theirs}.k_norm", dim)


def _mlp(spec: LayerSpec, ours: str, theirs: list[str], hidden: int) -> Iterator[Weight]:
    gate_up = {f"{mlp}.{name}_proj": hidden for mlp in theirs for name in ("gate", "up")}
    down = {f"{mlp}.down_proj": spec.width for mlp in theirs}
    yield from _linear(f"{ours}/gate_up", gate_up, spec.width, "out", spec.mlp_bias)
    yield from _linear(f"{ours}/down", down, hidden, "in", spec.mlp_bias)


def _experts(layer: LayerSpec, spec: ExpertsSpec, ours: str, theirs: str) -> Iterator[Weight]:
    """The router and the gate are no kernels, so they stay float32 and are never quantised."""
    yield Weight(f"{ours}/router", {f"{theirs}.gate.weight": (spec.count, layer.width)})
    yield from _expert_matrices(layer, spec, ours, theirs)
    if layer.mlp_width:
        gate: dict[str, Shape] = {f"{theirs}.shared_expert_gate.weight": (1, layer.width)}
        yield Weight(f"{ours}/shared_gate", gate)
        yield from _mlp(layer, f"{ours}/shared", [f"{theirs}.shared_expert"], layer.mlp_width)


def _experts_with_norms(
    layer: LayerSpec, spec: ExpertsSpec, ours: str, theirs: str
) -> Iterator[Weight]:
    router, width = f"{theirs}.router", layer.width
    yield Weight(f"{ours}/router", {f"{router}.proj.weight": (spec.count, width)})
    yield Weight(f"{ours}/router_norm/scale", {f"{router}.scale": (width,)}, gain=width**-0.5)
    yield Weight(f"{ours}/scales", {f"{router}.per_expert_scale": (spec.count,)})
    yield from _expert_matrices(layer, spec, ours, theirs)
    yield from _mlp(layer, f"{ours}/shared", [f"{theirs}.mlp"], layer.mlp_width)
    yield norm_weight(layer, f"{ours}/norm", f"{theirs}.pre_feedforward_layernorm_2")
    yield norm_weight(layer, f"{ours}/post_norm", f"{theirs}.post_feedforward_layernorm_2")
    yield norm_weight(layer, f"{ours}/shared_post_norm", f"{theirs}.post_feedforward_layernorm_1")


def _expert_matrices(layer: LayerSpec, spec: ExpertsSpec, ours: str, theirs: str) -> list[Weight]:
    each = [f"{theirs}.experts.{i}" for i in range(spec.count)]
    return [replace(weight, experts=spec) for weight in _mlp(layer, ours, each, spec.width)]


def _delta_net(spec: DeltaNetSpec, width: int, layer: str, theirs: str) -> Iterator[Weight]:
    ours, heads, channels = f"{layer}/delta_net", spec.value_heads, spec.channels
    sizes = {"qkv": sum(channels), "z": channels[2], "b": heads, "a": heads}
    joined: dict[str, Shape] = {
        f"{theirs}.in_proj_{x}.weight": (n, width) for x, n in sizes.items()
    }
    yield Weight(f"{ours}/in/kernel", joined, "out", channels)
    yield from _linear(f"{ours}/out", {f"{theirs}.out_proj": width}, channels[2], "in", False)
    taps = sum(channels), 1, spec.conv_width
    yield Weight(f"{ours}/conv", {f"{theirs}.conv1d.weight": taps}, "out", channels)
    yield Weight(f"{ours}/a_log", {f"{theirs}.A_log": (heads,)}, "out")
    yield Weight(f"{ours}/dt_bias", {f"{theirs}.dt_bias": (heads,)}, "out")
    yield Weight(f"{ours}/norm/scale", {f"{theirs}.norm.weight": (spec.value_dim,)})


def _linear(
    path: str, outputs: dict[str, int], inputs: int, split: Literal["out", "in"], has_bias: bool
) -> Iterator[Weight]:
    kernels: dict[str, Shape] = {f"{name}.weight": (n, inputs) for name, n in outputs.items()}
    yield Weight(f"{path}/kernel", kernels, split)
    if has_bias:
        biases: dict[str, Shape] = {f"{name}.bias": (n,) for name, n in outputs.items()}
        yield Weight(f"{path}/bias", biases, "out" if split == "out" else None)


def weight_specs(config: ModelConfig) -> PyTree[P]:
    return unflatten_dict({weight.path: weight.spec for weight in weight_table(config)}, sep="/")


def embeds_from_lm_head(config: ModelConfig, shards: int) -> bool:
    """Of a model that is not quantised. Packing must round nothing, and split nothing."""
    is_exact = config.stored_in_bfloat16 and not config.bits_per_weight
    return config.tied and is_exact and shards == 1


def embedding_weight(config: ModelConfig) -> Weight:
    return next(weight for weight in weight_table(config) if weight.is_table)
