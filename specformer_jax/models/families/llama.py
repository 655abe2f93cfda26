"""Llama, and the families that differ from it by a few switches."""

from dataclasses import replace

from specformer_jax.errors import SpecformerError
from specformer_jax.models.config import LayerSpec
from specformer_jax.models.families.keys import Json, count, read_layer, read_window, with_experts

_QUERY_SCALING = "llama_4_scaling_beta"
MIXTRAL_DEFAULTS = {
    "sliding_window": None,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "num_experts": 8,
    "num_local_experts": None,
    "num_experts_per_tok": 2,
}
QWEN3_MOE_DEFAULTS = {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_local_experts": None,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def llama(raw: Json, index: int) -> LayerSpec:
    is_set = bool(raw.get("use_sliding_window", True) and raw.get("sliding_window"))
    if read_window(raw, index, is_set and index >= raw.get("max_window_layers", 0)):
        # transformers ignores it in a prompt and honours it afterwards, so nothing can match it.
        raise SpecformerError(
            "a Llama has no sliding window. Remove sliding_window, or make the model a Mistral."
        )
    return _with_biases(read_layer(raw), raw)


def mistral(raw: Json, index: int) -> LayerSpec:
    raw = {"sliding_window": 4096, "num_key_value_heads": 8, **raw}
    return replace(read_layer(raw), window=read_window(raw, index, bool(raw["sliding_window"])))


def mixtral(raw: Json, index: int) -> LayerSpec:
    return with_experts(mistral(raw, index), raw, "intermediate_size")


def ministral3(raw: Json, index: int) -> LayerSpec:
    """It scales its queries only past `ministral3_context`."""
    rope = {key: value for key, value in _ministral3_rope(raw).items() if key != _QUERY_SCALING}
    return mistral({**raw, "rope_scaling": rope}, index)


def ministral3_context(raw: Json) -> int:
    rope, context = _ministral3_rope(raw), count(raw, "max_position_embeddings")
    return count(rope, "original_max_position_embeddings") if rope[_QUERY_SCALING] else context


def _ministral3_rope(raw: Json) -> Json:
    return raw.get("rope_scaling") or raw["rope_parameters"]


def qwen2(raw: Json, index: int) -> LayerSpec:
    return replace(read_layer(raw), qkv_bias=True, window=_qwen_window(raw, index))


def qwen3(raw: Json, index: int) -> LayerSpec:
    bias, window = bool(raw.get("attention_bias")), _qwen_window(raw, index)
    spec = read_layer(raw, head_dim=128)
    return replace(spec, qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)


def qwen3_moe(raw: Json, index: int) -> LayerSpec:
    """Unlike the dense model's, its heads have no default size, and a window covers all layers."""
    head_dim = count(
        raw, "head_dim", count(raw, "hidden_size") // count(raw, "num_attention_heads")
    )
    spec = qwen3({**raw, "head_dim": head_dim, "max_window_layers": 0, "layer_types": None}, index)
    is_in_between = (index + 1) % count(raw, "decoder_sparse_step", 1) > 0
    if is_in_between or index in (raw.get("mlp_only_layers") or []):
        return spec
    return with_experts(spec, raw, "moe_intermediate_size", bool(raw.get("norm_topk_prob")))


def smollm3(raw: Json, index: int) -> LayerSpec:
    spec = _with_biases(read_layer({"rope_theta": 2e6, "num_key_value_heads": 4, **raw}), raw)
    if raw.get("no_rope_layers"):
        has_rope = raw["no_rope_layers"][index]  # Whatever its name says.
    else:
        has_rope = (index + 1) % count(raw, "no_rope_layer_interval", 4)
    is_set = bool(raw.get("use_sliding_window") and raw.get("sliding_window"))
    rope = spec.rope if has_rope else replace(spec.rope, fraction=0.0)
    return replace(spec, rope=rope, window=read_window(raw, index, is_set and not has_rope))


def _with_biases(spec: LayerSpec, raw: Json) -> LayerSpec:
    bias, mlp_bias = bool(raw.get("attention_bias")), bool(raw.get("mlp_bias"))
    return replace(spec, qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias)


def _qwen_window(raw: Json, index: int) -> int | None:
    window = raw.get("sliding_window", 4096) if raw.get("use_sliding_window") else None
    is_late = index >= raw.get("max_window_layers", 28)
    return read_window({**raw, "sliding_window": window}, index, bool(window) and is_late)
