"""Tiny random models in the layout of transformers, written without importing it."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A token below 256 is the byte of that value.
END_OF_TEXT, TURN_START, TURN_END = 256, 257, 258
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
    "gemma4_unified_text": "Gemma4UnifiedForCausalLM",
    "granite": "GraniteForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
}
WITH_EXPERTS = "granitemoe", "mixtral", "qwen3_moe", "qwen3_5_moe_text"
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
# What makes each family differ from Llama, within two layers and a short text.
FAMILY_CONFIG = {
    "mistral": {"sliding_window": 11},
    "smollm3": {"no_rope_layers": [1, 0], "pad_token_id": END_OF_TEXT},
    "gemma3_text": {
        "hidden_act": None,
        "sliding_window": 11,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 3,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "qwen3_5_text": {
        "layer_types": [LINEAR, FULL],
        "head_dim": 16,
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 12,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 4,
    },
    "granite": {
        "attention_multiplier": 0.25,
        "embedding_multiplier": 1.5,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.25,
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 11},
    # Some of these experts begin within a panel of the CPU kernels.
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12},
}
FAMILY_CONFIG["gemma4_unified_text"] = {
    "hidden_act": None,
    "sliding_window": 11,
    "layer_types": [SLIDING, FULL],
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 6,
    "final_logit_softcapping": 8.0,
}
# No release has all of this at once.
FAMILY_CONFIG["gemma4_text"] = {
    **FAMILY_CONFIG["gemma4_unified_text"],
    **{"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2},
    **{"use_double_wide_mlp": True, "hidden_size_per_layer_input": 8},
    **{"vocab_size_per_layer_input": 259, "enable_moe_block": True},
    **{"num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 12},
}
FAMILY_CONFIG["granitemoe"] = {
    **FAMILY_CONFIG["granite"],
    **{"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 48},
}
FAMILY_CONFIG["qwen3_5_moe_text"] = {
    **FAMILY_CONFIG["qwen3_5_text"],
    **FAMILY_CONFIG["qwen3_moe"],
    **{"shared_expert_intermediate_size": 24, "intermediate_size": None},
}
DEFAULT_CONFIG = {
    "vocab_size": 259,
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 12,
    "num_key_value_heads": 6,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}


def write_tiny_model(
    folder, family="llama", *, seed=0, storage="bfloat16", files=1, end_tokens=(TURN_END,), **config
):
    """Writes a model and returns its folder. `config` overrides config.json; None drops a key.

    Untied, it writes printable ASCII, and an end token about once in a hundred.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    named = {"model_type": family, "architectures": [ARCHITECTURES[family]], "dtype": storage}
    named |= FAMILY_CONFIG.get(family, {})
    config = {**DEFAULT_CONFIG, **named, "eos_token_id": TURN_END, **config}
    config = {key: value for key, value in config.items() if value is not None}
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", {"eos_token_id": list(end_tokens)})
    tensors = _random_tensors(config, np.random.default_rng(seed))
    _write_tensors(folder, {k: x.astype(jnp.dtype(storage)) for k, x in tensors.items()}, files)
    _write_tokenizer(folder)
    return folder


def spoil_token(folder, token):
    """Puts a NaN in its embedding, so that only the texts that hold it fail."""
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][token, 0] = np.nan
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def _random_tensors(config, rng):
    width, family = config["hidden_size"], config["model_type"]
    table = (config["vocab_size"], width)
    tensors = {
        "model.embed_tokens.weight": rng.normal(0, 0.1 if "gemma" in family else 0.5, table),
        # Mixed signs keep a tied model from echoing its input.
        "model.norm.weight": rng.uniform(0.5, 1.5, width) * rng.choice([-1, 1], width),
    }
    if not config["tie_word_embeddings"]:
        likely = np.isin(np.arange(table[0]), [*range(32, 127), TURN_END])
        rows = rng.normal(size=table)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        tensors["lm_head.weight"] = rows * np.where(likely, 3, 0.3)[:, None]
    kinds = config.get("layer_types") or [FULL] * config["num_hidden_layers"]
    layers = {f"model.layers.{i}": kind for i, kind in enumerate(kinds)}
    if config.get("mtp_num_hidden_layers"):
        layers["mtp.layers.0"] = FULL
        tensors["mtp.fc.weight"] = rng.normal(0, width**-0.5, (width, 2 * width))
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            tensors[f"mtp.{name}.weight"] = rng.uniform(0.5, 1.5, width)
    for path, kind in layers.items():
        if "gemma4" in family:
            layer = _random_gemma4_layer(config, kind, int(path[-1]), rng)
        else:
            layer = _random_layer(config, kind, rng)
        if family in WITH_EXPERTS and int(path[-1]) not in config.get("mlp_only_layers", ()):
            layer = {k: x for k, x in layer.items() if "mlp." not in k}
            # Qwen3.5's releases fuse the experts of all layers but the multi-token one.
            layer |= _random_experts(config, "qwen3_5" in family and "mtp" not in path, rng)
        tensors |= {f"{path}.{name}": x for name, x in layer.items()}
    if narrow := config.get("hidden_size_per_layer_input"):
        size = narrow * len(kinds)
        tensors["model.embed_tokens_per_layer.weight"] = rng.normal(0, 0.3, (table[0], size))
        tensors["model.per_layer_model_projection.weight"] = rng.normal(size=(size, width))
        tensors["model.per_layer_projection_norm.weight"] = rng.uniform(0.5, 1.5, narrow)
    if family.startswith(("gemma3", "qwen3_5")):  # They scale by one more than is stored.
        tensors |= {k: x - 1 for k, x in tensors.items() if "norm" in k and "linear_attn" not in k}
    return tensors


def _random_layer(config, kind, rng):
    width, family = config["hidden_size"], config["model_type"]
    hidden = config.get("intermediate_size", 1)
    dim = config.get("head_dim", width // config["num_attention_heads"])
    q, kv = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    out_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias, tensors = out_bias or family == "qwen2", {}
    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    if "gemma" in family:
        norms |= {"pre_feedforward_layernorm": width, "post_feedforward_layernorm": width}
    # Outputs, inputs, gain and bias. Sharp attention keeps greedy text from falling into loops.
    if kind == LINEAR:
        heads, value_dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        values = heads * value_dim
        sizes = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
        linears = {f"linear_attn.in_proj_{x}": (n, width, 1, False) for x, n in sizes.items()}
        linears["linear_attn.out_proj"] = width, values, 1, False
        norms["linear_attn.norm"] = value_dim
        tensors["linear_attn.conv1d.weight"] = rng.normal(0, 0.7, (sizes["qkv"], 1, 4))
        # From heads that forget at once to heads that remember a whole test's text.
        tensors["linear_attn.A_log"] = np.linspace(-5, 2, heads)
        tensors["linear_attn.dt_bias"] = rng.normal(size=heads)
    else:
        linears = {
            "self_attn.q_proj": (2 * q if "qwen3_5" in family else q, width, 2.5, qkv_bias),
            "self_attn.k_proj": (kv, width, 1, qkv_bias),
            "self_attn.v_proj": (kv, width, 1, qkv_bias),
            "self_attn.o_proj": (width, q, 0.5, out_bias),
        }
        if family.startswith(("qwen3", "gemma")):
            norms |= {"self_attn.q_norm": dim, "self_attn.k_norm": dim}
    linears |= {
        "mlp.gate_proj": (hidden, width, 1, mlp_bias),
        "mlp.up_proj": (hidden, width, 1, mlp_bias),
        "mlp.down_proj": (width, hidden, 1, mlp_bias),
    }
    for name, (outputs, inputs, gain, has_bias) in linears.items():
        tensors[f"{name}.weight"] = rng.normal(0, gain / inputs**0.5, (outputs, inputs))
        if has_bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.1, outputs)
    return tensors | {f"{name}.weight": rng.uniform(0.5, 1.5, n) for name, n in norms.items()}


def _random_gemma4_layer(config, kind, index, rng):
    width, sizes = config["hidden_size"], dict(config)
    is_shared = index >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    has_no_values = kind == FULL and config.get("attention_k_eq_v")
    if kind == FULL:
        sizes["head_dim"] = config["global_head_dim"]
    if has_no_values:
        sizes["num_key_value_heads"] = config["num_global_key_value_heads"]
    if is_shared and config.get("use_double_wide_mlp"):
        sizes["intermediate_size"] *= 2
    absent = ("k_proj", "k_norm", "v_proj") if is_shared else ("v_proj",) if has_no_values else ()
    layer = _random_layer(sizes, kind, rng)
    tensors = {k: x for k, x in layer.items() if not any(name in k for name in absent)}
    tensors["self_attn.q_norm.weight"] *= 2 / sizes["head_dim"] ** 0.5  # Its scores are not scaled.
    scales = {"layer_scalar": 1}
    if narrow := config.get("hidden_size_per_layer_input"):
        tensors["per_layer_input_gate.weight"] = rng.normal(0, 0.2, (narrow, width))
        tensors["per_layer_projection.weight"] = rng.normal(0, 0.2, (width, narrow))
        scales["post_per_layer_input_norm.weight"] = width
    if config.get("enable_moe_block"):
        experts = {k.removeprefix("mlp."): x for k, x in _random_experts(config, True, rng).items()}
        tensors |= {"router.proj.weight": experts.pop("gate.weight") * width**0.5, **experts}
        scales |= {"router.scale": width, "router.per_expert_scale": config["num_experts"]}
        for name in (
            "post_feedforward_layernorm_1",
            "post_feedforward_layernorm_2",
            "pre_feedforward_layernorm_2",
        ):
            scales[f"{name}.weight"] = width
    return tensors | {name: rng.uniform(0.5, 1.2, size) for name, size in scales.items()}


def _random_experts(config, is_fused, rng):
    """Under the names that each family's releases have."""
    width, family = config["hidden_size"], config["model_type"]
    count = config.get("num_experts") or config["num_local_experts"]
    hidden = config.get("moe_intermediate_size") or config["intermediate_size"]

    def matrix(*shape):
        return rng.normal(0, shape[-1] ** -0.5, shape)

    router, down = matrix(count, width), matrix(count, width, hidden)
    gate_up = matrix(count, 2 * hidden, width)
    if family == "granitemoe":
        tensors = {"router.layer": router, "input_linear": gate_up, "output_linear": down}
        return {f"block_sparse_moe.{name}.weight": x for name, x in tensors.items()}
    tensors = {"gate.weight": router}
    if is_fused:
        tensors |= {"experts.gate_up_proj": gate_up, "experts.down_proj": down}
    else:
        names = ["w1", "w3", "w2"] if family == "mixtral" else ["gate_proj", "up_proj", "down_proj"]
        for name, stack in zip(names, [*np.split(gate_up, 2, axis=1), down], strict=True):
            tensors |= {f"experts.{i}.{name}.weight": x for i, x in enumerate(stack)}
    if shared := config.get("shared_expert_intermediate_size"):
        shapes = {"gate": (shared, width), "up": (shared, width), "down": (width, shared)}
        tensors |= {f"shared_expert.{x}_proj.weight": matrix(*shape) for x, shape in shapes.items()}
        tensors["shared_expert_gate.weight"] = matrix(1, width)
    module = "block_sparse_moe" if family == "mixtral" else "mlp"
    return {f"{module}.{name}": x for name, x in tensors.items()}


def _write_tensors(folder, tensors, files):
    names = [f"model-{i + 1:05}-of-{files:05}.safetensors" for i in range(files)]
    if files == 1:
        names = ["model.safetensors"]
    file_of = {tensor: names[i % files] for i, tensor in enumerate(tensors)}
    for name in names:
        part = {tensor: x for tensor, x in tensors.items() if file_of[tensor] == name}
        safetensors.numpy.save_file(part, folder / name, {"format": "pt"})
    if files > 1:
        index = {"metadata": {}, "weight_map": file_of}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_tokenizer(folder):
    # Byte-level vocabularies write each invisible byte with a character from U+0100 on.
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    vocabulary = {chr(byte if byte in visible else next(stand_ins)): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHATML,
    }
    _write_json(folder / "tokenizer_config.json", settings)


def _write_json(path, values):
    path.write_text(json.dumps(values, indent=2))


def files_of(folder):
    """A folder's files, as the stand-in hub takes them."""
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}
