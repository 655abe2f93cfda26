"""deepseek-ai/DeepSpec writes random heads, decodes with them, and gives its training loss."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from deepspec.eval.dspark import Qwen3DSparkEvaluator
from deepspec.eval.eagle3 import Qwen3Eagle3Evaluator
from deepspec.modeling.dspark import common
from deepspec.modeling.dspark import qwen3 as dspark
from deepspec.modeling.dspark.loss import compute_dspark_loss
from deepspec.modeling.eagle3 import qwen3 as eagle3
from deepspec.utils.config import ConfigNode
from recording import (
    DRAFTS,
    GROUPED,
    LAYER,
    NEW_TOKENS,
    PROMPT,
    Recording,
    load_target,
    randomise,
    watch,
)
from torch.nn.attention.flex_attention import create_mask
from transformers import AutoModelForCausalLM, Qwen3Config

EAGLE3 = {
    "target_model_name_or_path": "target",
    "target_layer_ids": [0, 1, 3, 5, 6],
    "ttt_length": DRAFTS,
    "step_loss_decay": 0.8,
    "draft_num_hidden_layers": 1,
}
BLOCK = {
    "num_draft_layers": 2,
    "target_layer_ids": [-1, 2, 5],
    "block_size": DRAFTS,
    "mask_token_id": 256,
    "num_anchors": NEW_TOKENS,
    "markov_head_type": "vanilla",
}
# The weights of the losses are those of its published configs.
DFLASH_LOSS = {"ce_loss_alpha": 1.0, "l1_loss_alpha": 0.0, "confidence_head_alpha": 0.0}
DSPARK_LOSS = {"ce_loss_alpha": 0.1, "l1_loss_alpha": 0.9, "confidence_head_alpha": 1.0}
DSPARK = BLOCK | DSPARK_LOSS | {"markov_rank": 4, "confidence_head_with_markov": True}
CASES = {
    "deepspec-eagle3": EAGLE3,
    "deepspec-dflash": BLOCK | DFLASH_LOSS | {"markov_rank": 0},
    "deepspec-dspark": DSPARK,
    # As beside a fine-tune, its embedding and LM head are not the target's.
    "deepspec-dspark-drifted": DSPARK | {"confidence_head_with_markov": False, "drift": 0.05},
}


def record(name, keys, target):
    is_eagle = "ttt_length" in keys
    evaluator = object.__new__(Qwen3Eagle3Evaluator if is_eagle else Qwen3DSparkEvaluator)
    config = (eagle3 if is_eagle else dspark).build_draft_config(
        target_config=Qwen3Config(**LAYER | GROUPED, num_hidden_layers=8, rope_theta=1e6),
        model_args=ConfigNode(keys),
    )
    recording, model_class = Recording(name), evaluator.draft_model_cls
    head = randomise(name, model_class(config), target, drift=keys.get("drift", 0))
    head.bfloat16().save_pretrained(recording.folder)
    head = model_class.from_pretrained(
        recording.folder, dtype="float32", attn_implementation="sdpa"
    )

    propose, logits = evaluator._propose, watch(head.lm_head)
    bias = watch(head.markov_head.markov_w2) if keys.get("markov_rank") else []

    def propose_and_add(**inputs):
        logits.clear(), bias.clear()
        proposal = propose(**inputs)
        total = torch.cat(logits, dim=1)[0] + (torch.cat(bias) if bias else 0)
        confidence = getattr(proposal, "confidence_logits", None)
        drafts = recording.add(
            inputs["start"] + 1, total, *([] if confidence is None else confidence)
        )
        assert torch.equal(drafts, proposal.verify_input_ids[0, 1:])
        return proposal

    evaluator.__dict__.update(
        target_model=target,
        draft_model=head,
        args=SimpleNamespace(temperature=0, confidence_threshold=0, max_new_tokens=NEW_TOKENS),
        confidence_head_recorder=None,
        _propose=propose_and_add,
    )
    text = evaluator.generate_one_sample(input_ids=PROMPT, stop_token_ids=None).output_ids
    recording.save(text)
    if not is_eagle and "drift" not in keys:
        np.savez(recording.folder / "loss.npz", **training_loss(head, keys, target, text.clone()))


@torch.enable_grad()
@mock.patch("torch.distributed.get_world_size", lambda: 1)
def training_loss(head, keys, target, text):
    """With every anchor of the answer. Its sparse mask has no gradient on a CPU, so it is dense."""
    with torch.no_grad():
        states = target(text, output_hidden_states=True).hidden_states
    is_answer = (torch.arange(text.shape[1]) >= PROMPT.shape[1])[None].float()
    features = common.extract_context_feature(states, head.target_layer_ids)
    with mock.patch.object(common, "create_block_mask", create_mask):
        outputs = head(text, features, is_answer, states[-1])
    loss = compute_dspark_loss(
        outputs=outputs, loss_decay_gamma=4.0, **{key: keys[key] for key in DSPARK_LOSS}
    )
    [gradient] = torch.autograd.grad(loss, head.fc.weight)
    return {"loss": loss.item(), "fc_gradient": gradient}


if __name__ == "__main__":
    for case in CASES.items():
        record(*case, load_target(AutoModelForCausalLM))
