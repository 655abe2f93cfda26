"""Writes gguf.zip: a tiny model of each family, and what llama.cpp's own converter makes of it.

python -m tests.references.convert_gguf PATH/TO/llama.cpp
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.checkpoints import FULL, SLIDING, write_tiny_model

SIZES = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TIED = {"tie_word_embeddings": True}
QWEN3_5 = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
    **TIED,
}
GEMMA4 = {
    "num_global_key_value_heads": 1,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    },
    **TIED,
}
MODELS = {
    # Wide enough to be quantised.
    "llama": ("llama", {"hidden_size": 32, "intermediate_size": 64}),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "head_dim": 16, "mlp_bias": True, **TIED}),
    "fused": ("llama", {"attention_bias": True, **TIED}),
    "ministral3": (
        "llama",
        {
            "model_type": "ministral3",
            "architectures": ["Ministral3ForCausalLM"],
            "rope_parameters": YARN
            | {
                "rope_theta": 1e6,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
    ),
    "qwen2": ("qwen2", {"rope_scaling": YARN, **TIED}),
    "qwen3": ("qwen3", TIED),
    "smollm3": ("smollm3", TIED),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "sliding_window_pattern": 6,
            "query_pre_attn_scalar": 8,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            **TIED,
        },
    ),
    "qwen35": ("qwen3_5_text", QWEN3_5),
    "granite": ("granite", {"head_dim": None, **TIED}),
    "granitemoe": (
        "granitemoe",
        {"head_dim": None, "num_local_experts": 4, "intermediate_size": 32, **TIED},
    ),
    "mixtral": ("mixtral", {"sliding_window": None, **TIED}),
    "qwen3moe": ("qwen3_moe", {"norm_topk_prob": True, "num_experts": 4, **TIED}),
    "qwen35moe": ("qwen3_5_moe_text", {**QWEN3_5, "num_experts": 4, "linear_value_head_dim": 4}),
    "gemma4": ("gemma4_text", {**GEMMA4, "num_experts": 4}),
}


def main(source):
    sys.path[:0] = [f"{source}/gguf-py", source]
    import conversion.base
    import gguf

    # It knows a tokenizer by the ids of a text, and so knows no tiny one.
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    # Gemma 4's would want a vocabulary like SentencePiece's.
    conversion.get_model_class(
        "Gemma4ForCausalLM"
    ).set_vocab = conversion.base.TextModel._set_vocab_gpt2
    with tempfile.TemporaryDirectory() as work:
        for name, (family, config) in MODELS.items():
            folder = write_tiny_model(Path(work, name), family, **(SIZES | config))
            [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
            conversion.get_model_class(architecture)(
                folder,
                gguf.LlamaFileType.MOSTLY_BF16,
                Path(work, f"{name}.gguf"),
                fuse_qkv=name == "fused",
                fuse_gate_up_exps=name in ("qwen35moe", "gemma4"),
            ).write()
        shutil.make_archive(str(Path(__file__).with_name("gguf")), "zip", work)


if __name__ == "__main__":
    main(sys.argv[1])
