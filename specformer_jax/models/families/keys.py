"""Keys of `config.json` that all families write alike."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specformer_jax.errors import SpecformerError
from specformer_jax.models.config import ExpertsSpec, LayerSpec
from specformer_jax.models.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from specformer_jax.ops import Activation

Json = Mapping[str, Any]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_ROPE_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "factor"}
_ROPE_KEYS |= {"original_max_position_embeddings", "attention_factor", "mscale", "mscale_all_dim"}
# Text has one position for all of M-RoPE's sections.
_ROPE_KEYS |= {"beta_fast", "beta_slow", "truncate", "mrope_section", "mrope_interleaved"}
# Left in configs by other implementations of YaRN. transformers ignores them.
_ROPE_KEYS |= {"attn_factor", "extrapolation_factor", "finetuned", "max_position_embeddings"}


def count(raw: Json, key: str, default: int | None = None) -> int:
    value = raw[key] if default is None else raw.get(key) or default
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} is {value!r}, not a positive whole number")
    return value


def positive(raw: Json, key: str) -> float:
    if type(value := raw[key]) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{key} is {value!r}, not a positive number")
    return float(value)


def read_layer(raw: Json, head_dim: int | None = None) -> LayerSpec:
    """Without biases, and with full attention."""
    width, heads = count(raw, "hidden_size"), count(raw, "num_attention_heads")
    if (activation := raw.get("hidden_act", "silu")) not in _ACTIVATIONS:
        raise SpecformerError(
            f"the activation {activation} is not supported. Choose a model with one of these: "
            f"{', '.join(_ACTIVATIONS)}."
        )
    return LayerSpec(
        width=width,
        mlp_width=count(raw, "intermediate_size"),
        heads=heads,
        kv_heads=count(raw, "num_key_value_heads", heads),
        head_dim=count(raw, "head_dim", head_dim or width // heads),
        norm_epsilon=float(raw.get("rms_norm_eps", 1e-6)),
        rope=read_rope(raw),
        activation=_ACTIVATIONS[activation],
    )


def with_experts(
    spec: LayerSpec, raw: Json, width_key: str, renormalises: bool = True, shared_width: int = 0
) -> LayerSpec:
    """transformers reads the number of experts by either name, and may save it by the other."""
    experts = count(raw, "num_local_experts" if raw.get("num_local_experts") else "num_experts")
    if (per_token := count(raw, "num_experts_per_tok")) > experts:
        raise ValueError(f"a token is to use {per_token} experts, and there are {experts}")
    routed = ExpertsSpec(experts, per_token, count(raw, width_key), renormalises)
    return replace(spec, experts=routed, mlp_width=shared_width, mlp_bias=False)


def is_layer_type(raw: Json, index: int, kind: str, otherwise: bool) -> bool:
    """Whether a layer is of the one `kind` that its family has beside full attention."""
    if not (kinds := raw.get("layer_types")):
        return otherwise
    if len(kinds) <= index:
        raise ValueError(f"layer_types lists {len(kinds)} layers, and there are more")
    if kinds[index] not in (FULL, kind):
        raise SpecformerError(
            f"the layer type {kinds[index]} is not supported in this family. Choose a model with "
            f"{FULL} and {kind} layers."
        )
    return kinds[index] == kind


def read_window(raw: Json, index: int, otherwise: bool) -> int | None:
    return count(raw, "sliding_window") if is_layer_type(raw, index, SLIDING, otherwise) else None


def read_rope(raw: Json) -> Rope:
    """transformers 5 writes `rope_parameters`; 4 wrote `rope_theta` beside `rope_scaling`."""
    own = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {**raw, **own}
    theta = float(rope.get("rope_theta") or 10_000)
    fraction = float(rope.get("partial_rotary_factor") or 1)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise SpecformerError(
            f"the RoPE type {kind} is not supported. Choose a model with default, linear, llama3 "
            "or yarn RoPE."
        )
    if kind in ("linear", "yarn") and (unknown := sorted(own.keys() - _ROPE_KEYS)):
        raise SpecformerError(
            f"the RoPE parameter {unknown[0]} is not supported. Choose a model without it."
        )
    if kind == "default":
        return Rope(theta, None, fraction)
    if not (factor := float(rope["factor"])) > 0:
        raise ValueError(f"the RoPE factor is {factor}, not a positive number")
    if kind == "linear":
        return Rope(theta, LinearScaling(factor), fraction)
    context = count(raw, "max_position_embeddings")
    original = count(rope, "original_max_position_embeddings", context)
    if kind == "llama3":
        low, high = float(rope["low_freq_factor"]), float(rope["high_freq_factor"])
        return Rope(theta, Llama3Scaling(factor, low, high, original), fraction)
    fast, slow = float(rope.get("beta_fast") or 32), float(rope.get("beta_slow") or 1)
    scaling = YarnScaling(factor, original, fast, slow, bool(rope.get("truncate", True)))
    return Rope(theta, scaling, fraction, _yarn_attention_factor(rope, factor))


def _yarn_attention_factor(rope: Json, factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth
