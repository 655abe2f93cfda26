"""The `speculators` package takes a checkpoint's multi-token layer, and scores a chain with it."""

import numpy as np
import torch
from recording import DRAFTS, OUT, PROMPT, watch
from speculators.models import MTPDraftModel
from transformers import AutoModelForCausalLM

FOLDER = OUT / "speculators-mtp"
OBSERVED = 20


def record():
    """Its training pass gives one draft. As in vLLM, that draft's output then joins the states."""
    target = AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.float32)
    head = MTPDraftModel.from_training_args(
        target.config, num_speculative_steps=1, verifier_name_or_path=str(FOLDER)
    )
    states = target(PROMPT[:, :OBSERVED], output_hidden_states=True).hidden_states
    [layer], outputs, chain = head.target_layer_ids, watch(head.float().layers[0]), []
    hidden = states[layer]
    for _ in range(DRAFTS):
        [logits], *_ = head(PROMPT[:, : hidden.shape[1] + 2], hidden)
        chain.append(logits[0, -1])
        hidden = torch.cat([hidden, outputs[-1][:, -1:]], dim=1)
    stored = {"hidden_states": torch.stack(states, dim=2)[0], "logits": torch.stack(chain)}
    np.savez(FOLDER / "chain.npz", text=PROMPT[0], **stored)


if __name__ == "__main__":
    record()
