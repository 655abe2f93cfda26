"""The text models of Gemma 3 and Gemma 4."""

import math
from dataclasses import replace

from specformer_jax.errors import SpecformerError
from specformer_jax.models.config import LayerSpec
from specformer_jax.models.families.keys import (
    FULL,
    SLIDING,
    Json,
    count,
    read_layer,
    read_window,
    with_experts,
)

# Google's multimodal checkpoints list only what differs from these.
DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
UNIFIED_DEFAULTS = {
    **DEFAULTS,
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "global_head_dim": 512,
    "rope_parameters": None,
    "per_layer_config": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": None,
}
GEMMA4_DEFAULTS = {
    **UNIFIED_DEFAULTS,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
    "num_experts": None,
}
_GEMMA4_ROPE: Json = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma3(raw: Json, index: int) -> LayerSpec:
    window = read_window(raw, index, (index + 1) % count(raw, "sliding_window_pattern") > 0)
    rope = (raw.get("rope_parameters") or {}).get(SLIDING if window else FULL) or {}
    if window:
        rope = {"rope_theta": raw["rope_local_base_freq"], **rope}
    else:
        rope = {"rope_theta": raw["rope_theta"], **rope, **(raw.get("rope_scaling") or {})}
    spec = _gemma(raw, rope, window)
    return replace(
        spec,
        zero_centred_norms=True,
        query_gain=math.sqrt(spec.head_dim / raw["query_pre_attn_scalar"]),
    )


def gemma4(raw: Json, index: int) -> LayerSpec:
    spec = gemma4_unified(raw, index)
    if raw["hidden_size_per_layer_input"]:
        if raw["vocab_size_per_layer_input"] != raw["vocab_size"]:
            raise ValueError("vocab_size_per_layer_input differs from vocab_size")
        spec = replace(spec, per_layer_width=count(raw, "hidden_size_per_layer_input"))
    if not raw.get("enable_moe_block"):
        return spec
    raw = {**raw, "num_experts_per_tok": count(raw, "top_k_experts")}
    spec = with_experts(spec, raw, "moe_intermediate_size", shared_width=spec.mlp_width)
    return replace(spec, experts=spec.experts and replace(spec.experts, has_own_norms=True))


def gemma4_unified(raw: Json, index: int) -> LayerSpec:
    """Gemma 4 without per-layer embeddings or experts."""
    if raw["use_bidirectional_attention"] not in (None, False, "vision"):
        raise SpecformerError(
            "use_bidirectional_attention is not supported for text. Choose a causal model."
        )
    window, source = _gemma4_window(raw, index), _cache_source(raw, index)
    rope = (raw["rope_parameters"] or _GEMMA4_ROPE)[SLIDING if window else FULL]
    is_proportional = rope.get("rope_type") == "proportional"
    if is_proportional:
        rope = {"factor": 1.0, **rope, "rope_type": "linear"}
    spec = _gemma({**raw, **_head_sizes(raw, index, is_global=not window)}, rope, window)
    is_double = source is not None and raw.get("use_double_wide_mlp")
    return replace(
        spec,
        mlp_width=spec.mlp_width * (2 if is_double else 1),
        rope=replace(spec.rope, is_proportional=is_proportional),
        value_norm=True,
        values_from_keys=bool(raw.get("attention_k_eq_v")) and not window,
        shares_cache_of=source,
        scales_output=True,
        query_gain=math.sqrt(spec.head_dim),
    )


def _gemma(raw: Json, rope: Json, window: int | None) -> LayerSpec:
    """What both generations have."""
    spec = read_layer({**raw, "hidden_act": raw["hidden_activation"], "rope_scaling": rope})
    bias = bool(raw.get("attention_bias"))
    return replace(spec, qkv_bias=bias, out_bias=bias, qk_norm=True, window=window, post_norms=True)


def _gemma4_window(raw: Json, index: int) -> int | None:
    """transformers makes the last layer global, whatever the config says."""
    is_last = index == raw["num_hidden_layers"] - 1
    return None if is_last else read_window(raw, index, (index + 1) % 6 > 0)


def _cache_source(raw: Json, index: int) -> int | None:
    """The last layers each read the cache of the last earlier layer of their own type."""
    with_caches = raw["num_hidden_layers"] - (raw.get("num_kv_shared_layers") or 0)
    if index < with_caches:
        return None
    window = _gemma4_window(raw, index)
    alike = [i for i in range(with_caches) if _gemma4_window(raw, i) == window]
    if not alike:
        raise ValueError(f"num_kv_shared_layers leaves layer {index} no cache to read")
    return alike[-1]


def _head_sizes(raw: Json, index: int, is_global: bool) -> Json:
    """transformers saves `per_layer_config` in place of the releases' keys for global layers."""
    if raw["per_layer_config"] is not None:
        own = {int(i): keys for i, keys in raw["per_layer_config"].items()}.get(index, {})
        if others := sorted(own.keys() - {"head_dim", "num_key_value_heads"}):
            raise SpecformerError(
                f"{others[0]} in per_layer_config is not supported. Choose a model without it."
            )
        return own
    if not is_global:
        return {}
    fewer = raw.get("attention_k_eq_v") and raw.get("num_global_key_value_heads")
    return {
        "head_dim": raw["global_head_dim"],
        "num_key_value_heads": fewer or raw["num_key_value_heads"],
    }
