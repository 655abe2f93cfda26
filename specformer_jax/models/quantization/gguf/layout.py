"""Where each tensor of the original checkpoint lies in a GGUF file, and what was done to it."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int

from specformer_jax.models.checkpoint import EMBEDDING, LM_HEAD
from specformer_jax.models.config import DeltaNetSpec, ExpertsSpec, LayerSpec, ModelConfig
from specformer_jax.models.quantization.gguf.file import GgufFile, Tensor

Index = Int[np.ndarray, " count"]

# These pair neighbours for RoPE, where transformers pairs the halves of a head.
_INTERLEAVED_ROPE = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    # Gemma 4's.
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_OUTSIDE_THE_LAYERS = {
    "token_embd": EMBEDDING,
    "output": LM_HEAD,
    "output_norm": "model.norm.weight",
    "per_layer_token_embd": "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm": "model.per_layer_projection_norm.weight",
}
_ROUTER = {"ffn_gate_inp.weight": "mlp.gate.weight"}
_GEMMA4_ROUTER = {
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_MULTI_TOKEN_MODULES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}


@dataclass(frozen=True)
class Place:
    tensor: Tensor
    # The stored row for each original one.
    rows: range | Index
    # The original column for each stored one.
    columns: Index | None = None
    # From the stored values to the original ones.
    undo: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.tensor.shape[1:][-1:]

    def reordered(self, order: Index) -> "Place":
        """One of another length stays as it is, to be refused by its shape."""
        if len(order) != len(self.rows):
            return self
        return replace(self, rows=np.asarray(self.rows)[order])


def find_places(file: GgufFile, config: ModelConfig) -> dict[str, Place]:
    """By the names that transformers gives them."""
    stored = {name: Place(tensor, range(tensor.rows)) for name, tensor in file.tensors.items()}
    names = dict(_OUTSIDE_THE_LAYERS)
    layers = {f"model.layers.{i}": spec for i, spec in enumerate(config.layers)}
    if config.is_recurrent:  # Qwen3.5's multi-token layer is stored after the others.
        for theirs, ours in _MULTI_TOKEN_MODULES.items():
            names[f"blk.{len(layers)}.nextn.{theirs}"] = f"mtp.{ours}.weight"
        layers["mtp.layers.0"] = replace(config.layers[-1], delta_net=None)
    places = {
        ours: stored[f"{theirs}.weight"]
        for theirs, ours in names.items()
        if f"{theirs}.weight" in stored
    }
    is_interleaved = file.metadata["general.architecture"] in _INTERLEAVED_ROPE
    for i, (layer, spec) in enumerate(layers.items()):
        prefix = f"blk.{i}."
        own = {x.removeprefix(prefix): place for x, place in stored.items() if x.startswith(prefix)}
        if spec.delta_net:
            places |= {f"{layer}.linear_attn.{x}": y for x, y in _delta_net(own, spec.delta_net)}
        places |= {f"{layer}.{name}": place for name, place in _layer(own, spec, is_interleaved)}
    if config.layers[-1].zero_centred_norms:
        for name, place in places.items():
            if "norm" in name and "linear_attn" not in name:
                places[name] = replace(place, undo=lambda scale: scale - 1)
    return places


def _layer(
    stored: Mapping[str, Place], spec: LayerSpec, is_interleaved: bool
) -> Iterator[tuple[str, Place]]:
    modules = _MODULES | ({"ffn_norm": "pre_feedforward_layernorm"} if spec.post_norms else {})
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    sizes = {"attn_q": queries * (1 + spec.output_gate), "attn_k": keys, "attn_v": keys}
    if spec.experts:
        yield from _experts(stored, spec.experts)
    if scale := stored.get("layer_output_scale.weight"):
        yield "layer_scalar", scale
    for kind in ("weight", "bias"):
        own = {name: stored[f"{name}.{kind}"] for name in modules if f"{name}.{kind}" in stored}
        if not spec.delta_net:
            own |= _cut(stored.get(f"attn_qkv.{kind}"), sizes)
        for name, place in own.items():
            if is_interleaved and name in ("attn_q", "attn_k"):
                pairs = np.arange(place.shape[0]).reshape(-1, spec.head_dim // 2, 2)
                yield f"{modules[name]}.{kind}", place.reordered(pairs.swapaxes(1, 2).ravel())
            else:
                yield f"{modules[name]}.{kind}", place


def _delta_net(stored: Mapping[str, Place], spec: DeltaNetSpec) -> Iterator[tuple[str, Place]]:
    """The file lists each key head's first value head, then each one's second, and so on."""
    heads = np.arange(spec.value_heads).reshape(-1, spec.key_heads).T.ravel()
    values = (heads[:, None] * spec.value_dim + np.arange(spec.value_dim)).ravel()
    keys = sum(spec.channels[:2])
    channels = np.concatenate([np.arange(keys), keys + values])
    inputs = {"attn_qkv.weight": len(channels), "attn_gate.weight": len(values)}
    gates = {"ssm_beta.weight": len(heads), "ssm_alpha.weight": len(heads)}
    stored = {
        **stored,
        **_cut(stored.get("attn_qkv_gate.weight"), inputs),
        **_cut(stored.get("ssm_beta_alpha.weight"), gates),
    }
    yield "in_proj_qkv.weight", stored["attn_qkv.weight"].reordered(channels)
    yield "in_proj_z.weight", stored["attn_gate.weight"].reordered(values)
    yield "in_proj_b.weight", stored["ssm_beta.weight"].reordered(heads)
    yield "in_proj_a.weight", stored["ssm_alpha.weight"].reordered(heads)
    yield "conv1d.weight", stored["ssm_conv1d.weight"].reordered(channels)
    yield "dt_bias", stored["ssm_dt.bias"].reordered(heads)
    yield "A_log", replace(stored["ssm_a"].reordered(heads), undo=lambda rate: np.log(-rate))
    yield "norm.weight", stored["ssm_norm.weight"]
    columns = np.argsort(values) if spec.value_heads > spec.key_heads > 1 else None
    yield "out_proj.weight", replace(stored["ssm_out.weight"], columns=columns)


def _experts(stored: Mapping[str, Place], spec: ExpertsSpec) -> Iterator[tuple[str, Place]]:
    """A tensor holds one matrix of every expert."""
    for name, theirs in (_GEMMA4_ROUTER if spec.has_own_norms else _ROUTER).items():
        if place := stored.get(name):
            yield theirs, place
    if gate := stored.get("ffn_gate_inp_shexp.weight"):  # It is stored as a vector.
        row = replace(gate.tensor, shape=(1, math.prod(gate.tensor.shape)))
        yield "mlp.shared_expert_gate.weight", Place(row, range(1))
    module = "experts" if spec.has_own_norms else "mlp.experts"
    for stack in ("gate", "up", "down", "gate_up"):
        if place := stored.get(f"ffn_{stack}_exps.weight"):
            names = [
                f"{module}.{i}.{x}_proj.weight" for i in range(spec.count) for x in stack.split("_")
            ]
            yield from _cut(place, dict.fromkeys(names, len(place.rows) // len(names))).items()


def _cut(fused: Place | None, sizes: Mapping[str, int]) -> dict[str, Place]:
    """The last part takes what is left, so that a wrong size is refused."""
    if fused is None:
        return {}
    *starts, _ = itertools.accumulate(sizes.values(), initial=0)
    parts = zip(sizes, starts, [*starts[1:], None], strict=True)
    return {name: replace(fused, rows=fused.rows[start:stop]) for name, start, stop in parts}
