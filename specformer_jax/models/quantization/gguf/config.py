"""A GGUF file's metadata as the `config.json` that it was converted from."""

from collections.abc import Callable
from typing import Any

import numpy as np

from specformer_jax.errors import SpecformerError
from specformer_jax.models.families.keys import FULL, LINEAR, SLIDING
from specformer_jax.models.quantization.gguf.file import GgufFile
from specformer_jax.models.rope import Llama3Scaling

Json = dict[str, Any]

ROPE_FACTORS = "rope_freqs.weight"
# Ours, and the file's after the name of its architecture.
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_local_experts": "expert_count",
    "is_causal": "attention.causal",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ROPE_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
}
_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
_GEMMA3_27B_LAYERS = 62


def _llama(own: Json, config: Json) -> Json:
    """Mistral's files too are of this architecture, and say nothing of a sliding window."""
    return {"model_type": "llama"}


def _mistral3(own: Json, config: Json) -> Json:
    if (beta := own.get("attention.temperature_scale")) is None:
        return {"model_type": "mistral", "sliding_window": None}
    rope = config["rope_scaling"] | {"llama_4_scaling_beta": beta}
    return {"model_type": "ministral3", "rope_scaling": rope}


def _smollm3(own: Json, config: Json) -> Json:
    has_rope = [int(flag) for flag in own.get("attention.rope_pattern", [])]
    return {"model_type": "smollm3", "no_rope_layers": has_rope or None}


def _gemma3(own: Json, config: Json) -> Json:
    layers, window = config["num_hidden_layers"], own.get("attention.sliding_window")
    pattern = own.get("attention.sliding_window_pattern", 6) if window else 1
    if isinstance(pattern, int):
        pattern = [(i + 1) % pattern for i in range(layers)]
    # No file states it. llama.cpp too knows the one model that differs by its depth.
    narrow = config["hidden_size"] // config["num_attention_heads"]
    return {
        "model_type": "gemma3_text",
        "sliding_window": window,
        "layer_types": [SLIDING if slides else FULL for slides in pattern],
        "rope_local_base_freq": own.get("rope.freq_base_swa", 10_000),
        "query_pre_attn_scalar": narrow if layers == _GEMMA3_27B_LAYERS else config["head_dim"],
    }


def _qwen3_5(own: Json, config: Json) -> Json:
    recurrent = own.get("attention.recurrent_layers", [])[: config["num_hidden_layers"]]
    return {
        "model_type": "qwen3_5_text",
        "partial_rotary_factor": own["rope.dimension_count"] / config["head_dim"],
        "layer_types": [LINEAR if is_linear else FULL for is_linear in recurrent] or None,
        "full_attention_interval": own.get("full_attention_interval", 4),
        "linear_conv_kernel_dim": own["ssm.conv_kernel"],
        "linear_key_head_dim": own["ssm.state_size"],
        "linear_num_key_heads": own["ssm.group_count"],
        "linear_num_value_heads": own["ssm.time_step_rank"],
        "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
    }


# By `general.architecture`. Each adds to the config what is particular to it.
ARCHITECTURES: dict[str, Callable[[Json, Json], Json]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda own, config: {"model_type": "qwen2"},
    "qwen3": lambda own, config: {"model_type": "qwen3"},
    "smollm3": _smollm3,
    "gemma3": _gemma3,
    "qwen35": _qwen3_5,
}


def model_config(file: GgufFile) -> Json:
    architecture = file.metadata.get("general.architecture")
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise SpecformerError(f"it holds no model, but is of the type {kind}. Give the model's.")
    if architecture not in ARCHITECTURES:
        raise SpecformerError(
            f"the architecture {architecture} is not supported. Choose a GGUF file of one of "
            f"these: {', '.join(ARCHITECTURES)}."
        )
    own = {
        key.removeprefix(f"{architecture}."): x.tolist() if isinstance(x, np.ndarray) else x
        for key, x in file.metadata.items()
        if key.startswith(f"{architecture}.")
    }
    if own.get("pooling_type"):
        raise SpecformerError("it makes embeddings, not text. Choose a causal model.")
    if own["block_count"] > len(file.tensors):
        raise ValueError(f"it has {len(file.tensors)} tensors for {own['block_count']} layers")
    width, heads = own["embedding_length"], own["attention.head_count"]
    config = {
        "num_hidden_layers": own["block_count"] - own.get("nextn_predict_layers", 0),
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "num_key_value_heads": heads,
        "head_dim": width // heads,
        "rope_theta": 10_000,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
        "dtype": "bfloat16" if file.tensors["token_embd.weight"].type.name == "BF16" else "float32",
        **_renamed(own, _KEYS),
    }
    config["partial_rotary_factor"] = own.get("rope.dimension_count", 0) / config["head_dim"] or 1
    config["rope_scaling"] = _rope_scaling(file, own, config)
    return config | ARCHITECTURES[architecture](own, config)


def sampling_defaults(file: GgufFile) -> Json:
    return _renamed(dict(file.metadata), _SAMPLING_KEYS)


def _renamed(values: Json, keys: dict[str, str]) -> Json:
    return {ours: values[theirs] for ours, theirs in keys.items() if theirs in values}


def _rope_scaling(file: GgufFile, own: Json, config: Json) -> Json | None:
    if file.has_weights and (tensor := file.tensors.get(ROPE_FACTORS)):
        factors = tensor.read(0, tensor.rows).view(np.float32).ravel()
        return _llama3_scaling(factors, config["rope_theta"])
    rope = _renamed(own, _ROPE_KEYS)
    if older := own.get("rope.scale_linear"):
        rope = {"factor": older, **rope}
    if rope.get("rope_type") == "none" or not (rope.get("rope_type") or rope.get("factor")):
        return None
    return {"rope_type": "linear", "mscale": 1, **rope}


def _llama3_scaling(factors: np.ndarray, theta: float) -> Json:
    """The file has only what each frequency is divided by. These parameters give the same."""
    frequencies = theta ** -(np.arange(len(factors)) / len(factors))
    for context in (8192, *(2**power for power in range(4, 21))):
        scaling = Llama3Scaling(float(factors.max()), 1.0, 4.0, context)
        if np.allclose(frequencies / factors, scaling.apply(frequencies), rtol=1e-5, atol=0):
            return {
                "rope_type": "llama3",
                "factor": scaling.factor,
                "low_freq_factor": scaling.low_freq_factor,
                "high_freq_factor": scaling.high_freq_factor,
                "original_max_position_embeddings": context,
            }
    raise SpecformerError(
        f"its {ROPE_FACTORS} is not Llama 3's scaling of RoPE. Use the model's safetensors."
    )
