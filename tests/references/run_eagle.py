"""SafeAILab/EAGLE writes random heads, takes its own hidden states, and drafts a narrow tree."""

import json

import safetensors.torch
import torch
from eagle.model import cnets, modeling_llama_kv
from eagle.model.configs import EConfig
from recording import (
    DRAFT_TOKENS,
    DRAFTS,
    LAYER,
    OUT,
    VOCABULARY,
    Recording,
    load_target,
    randomise,
    vocabulary_maps,
    watch,
)
from transformers import AutoModelForCausalLM

CASES = {
    # As its training config: a plain Llama's name, and no `rope_theta`.
    "eagle": ({"architectures": ["LlamaForCausalLM"]}, DRAFT_TOKENS),
    "eagle-shuffled": (
        {"architectures": ["Eagle3LlamaForCausalLM"], "rope_theta": 100.0},
        DRAFT_TOKENS.flip(0),
    ),
    "eagle-all-tokens": ({"architectures": ["LlamaForCausalLMEagle3"]}, torch.arange(VOCABULARY)),
}


def record(name, keys, tokens):
    recording, target = Recording(name, tokens), load_target(AutoModelForCausalLM)
    config = {"model_type": "llama", **LAYER, "num_hidden_layers": 1, **keys}
    del config["head_dim"]
    recording.folder.mkdir()
    path = recording.folder / "config.json"
    path.write_text(json.dumps(config | {"draft_vocab_size": len(tokens)}, indent=2))

    head = cnets.Model(
        EConfig.from_pretrained(path), total_tokens=DRAFTS + 1, depth=DRAFTS - 1, top_k=1
    )
    head.t2d, head.d2t = vocabulary_maps(tokens)
    randomise(name, head, target, tokens, drift=0.05).eval().init_tree()
    tensors = {
        key: x.half() if x.is_floating_point() else x for key, x in head.state_dict().items()
    }
    head.load_state_dict(tensors)
    if len(tokens) < VOCABULARY:
        del tensors["embed_tokens.weight"]
        head.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
    safetensors.torch.save_file(tensors, recording.folder / "model.safetensors")

    theirs = modeling_llama_kv.LlamaForCausalLM.from_pretrained(OUT / "target").float()
    logits, read = watch(head.lm_head), 0

    def draft(text):
        nonlocal read
        states = torch.cat(theirs.model(text[:, :-1]).hidden_states, dim=-1)
        logits.clear()
        head.topK_genrate(states[:, read:], text, None, None)
        read = states.shape[1]
        return [torch.cat(logits)]

    recording.decode(target, draft)


if __name__ == "__main__":
    for name, case in CASES.items():
        record(name, *case)
