"""Llama, and the families that differ from it by a few switches."""

from dataclasses import replace

from specformer_jax.models.config import LayerSpec
from specformer_jax.models.families.keys import Json, count, read_rope


def _plain_layer(raw: Json, head_dim: int | None = None) -> LayerSpec:
    width, heads = count(raw, "hidden_size"), count(raw, "num_attention_heads")
    return LayerSpec(
        width=width,
        mlp_width=count(raw, "intermediate_size"),
        heads=heads,
        kv_heads=count(raw, "num_key_value_heads", heads),
        head_dim=count(raw, "head_dim", head_dim or width // heads),
        norm_epsilon=float(raw.get("rms_norm_eps", 1e-6)),
        rope=read_rope(raw),
    )


def llama(raw: Json, index: int) -> LayerSpec:
    bias, mlp_bias = bool(raw.get("attention_bias")), bool(raw.get("mlp_bias"))
    return replace(_plain_layer(raw), qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias)


def qwen2(raw: Json, index: int) -> LayerSpec:
    return replace(_plain_layer(raw), qkv_bias=True)


def qwen3(raw: Json, index: int) -> LayerSpec:
    bias = bool(raw.get("attention_bias"))
    return replace(_plain_layer(raw, head_dim=128), qkv_bias=bias, out_bias=bias, qk_norm=True)
