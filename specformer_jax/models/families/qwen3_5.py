"""Qwen3.5: Gated DeltaNet, with gated attention in every fourth layer."""

from dataclasses import replace

from specformer_jax.models.config import DeltaNetSpec, LayerSpec
from specformer_jax.models.families.keys import (
    LINEAR,
    Json,
    count,
    is_layer_type,
    read_layer,
    with_experts,
)

DEFAULTS = {"partial_rotary_factor": 0.25, "head_dim": 256, "num_key_value_heads": 4}
MOE_DEFAULTS = {
    **DEFAULTS,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def qwen3_5(raw: Json, index: int) -> LayerSpec:
    if (spec := read_layer(raw)).activation != "silu":
        raise ValueError(f"hidden_act is {raw['hidden_act']}, and this family's is silu")
    delta_net = DeltaNetSpec(
        key_heads=count(raw, "linear_num_key_heads", 16),
        value_heads=count(raw, "linear_num_value_heads", 32),
        key_dim=count(raw, "linear_key_head_dim", 128),
        value_dim=count(raw, "linear_value_head_dim", 128),
        conv_width=count(raw, "linear_conv_kernel_dim", 4),
    )
    in_between = (index + 1) % count(raw, "full_attention_interval", 4) > 0
    bias = bool(raw.get("attention_bias"))
    return replace(
        spec,
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=True,
        output_gate=True,
        zero_centred_norms=True,
        delta_net=delta_net if is_layer_type(raw, index, LINEAR, in_between) else None,
    )


def qwen3_5_moe(raw: Json, index: int) -> LayerSpec:
    shared = count(raw, "shared_expert_intermediate_size")
    spec = qwen3_5({**raw, "intermediate_size": shared}, index)
    return with_experts(spec, raw, "moe_intermediate_size", shared_width=shared)
