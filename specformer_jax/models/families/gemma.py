"""Gemma 3's text model."""

import math
from dataclasses import replace

from specformer_jax.models.config import LayerSpec
from specformer_jax.models.families.keys import FULL, SLIDING, Json, count, read_layer, read_window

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


def gemma3(raw: Json, index: int) -> LayerSpec:
    window = read_window(raw, index, (index + 1) % count(raw, "sliding_window_pattern") > 0)
    rope = (raw.get("rope_parameters") or {}).get(SLIDING if window else FULL) or {}
    if window:
        rope = {"rope_theta": raw["rope_local_base_freq"], **rope}
    else:
        rope = {"rope_theta": raw["rope_theta"], **rope, **(raw.get("rope_scaling") or {})}
    spec = read_layer({**raw, "hidden_act": raw["hidden_activation"], "rope_scaling": rope})
    bias = bool(raw.get("attention_bias"))
    return replace(
        spec,
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=True,
        window=window,
        post_norms=True,
        zero_centred_norms=True,
        query_gain=math.sqrt(spec.head_dim / raw["query_pre_attn_scalar"]),
    )
