"""Granite, dense or with experts: a Llama with four multipliers."""

import math
from dataclasses import replace

from specformer_jax.models.config import LayerSpec
from specformer_jax.models.families.keys import Json, positive, with_experts
from specformer_jax.models.families.llama import llama

DEFAULTS = {
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}
MOE_DEFAULTS = {**DEFAULTS, "num_local_experts": 8, "num_experts_per_tok": 2}


def granite(raw: Json, index: int) -> LayerSpec:
    spec = llama(raw, index)
    return replace(
        spec,
        query_gain=positive(raw, "attention_multiplier") * math.sqrt(spec.head_dim),
        residual_scale=positive(raw, "residual_multiplier"),
    )


def granite_moe(raw: Json, index: int) -> LayerSpec:
    return with_experts(granite(raw, index), raw, "intermediate_size")
