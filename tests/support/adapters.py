"""Adapters that peft itself saves for a tiny model, and the model that it makes of them."""

import copy
import warnings

import peft
import torch
import transformers

torch.set_num_threads(1)


def _load(base, vocab_size, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model


def write_adapter(
    folder, base, *, seed=0, vocab_size=None, half=False, dtype="auto", noise=0.1, **config
):
    """All that training would change is made random. `config` is for `peft.LoraConfig`."""
    torch.manual_seed(seed)
    config = {
        "task_type": "CAUSAL_LM",
        "r": 4,
        "lora_alpha": 7,
        "target_modules": "all-linear",
        **config,
    }
    with warnings.catch_warnings(action="ignore"):  # peft warns of every tied table.
        lora = peft.LoraConfig(**copy.deepcopy(config))  # It edits the lists that it is given.
        model = peft.get_peft_model(
            _load(base, vocab_size, dtype), lora, autocast_adapter_dtype=not half
        )
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += noise * torch.randn_like(weight)
        model.save_pretrained(folder)
    return folder


def load_with_peft(adapter, base, vocab_size=None):
    """Unmerged, on a base in float32."""
    torch.manual_seed(99)  # New rows must come from the adapter, not from the same generator.
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(_load(base, vocab_size, torch.float32), adapter)
