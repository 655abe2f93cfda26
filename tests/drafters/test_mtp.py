"""A checkpoint's multi-token layer, against transformers' own layer and against speculators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from specformer_jax import Engine, Sampling, SpecformerError
from specformer_jax.drafters.base import DraftStep, Observation, Text
from specformer_jax.drafters.methods.lookup import LOOKUP
from specformer_jax.drafters.methods.mtp import MTP
from specformer_jax.models.loader import TargetModel
from specformer_jax.ops import AttentionMetadata
from tests.support.checkpoints import write_tiny_model
from tests.support.engines import ragged_prompts, tokens_of, unrounded_heads
from tests.support.reference import greedy_tokens, load_reference, states_and_logits

[TEXT], SEEN, DRAFTS = ragged_prompts([24]), 20, 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("mtp"), "qwen3_5_text", mtp_num_hidden_layers=1)


def from_transformers(config, tensors):
    """It has the parts, but drops `mtp.*`."""
    parts = torch.nn.ModuleDict(
        {
            name: qwen.Qwen3_5RMSNorm(config.hidden_size, config.rms_norm_eps)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        }
    )
    parts["fc"] = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    parts["layers"] = torch.nn.ModuleList([qwen.Qwen3_5DecoderLayer(config, 1)])
    parts.load_state_dict({name.removeprefix("mtp."): x for name, x in tensors.items()})

    def layer(hidden, embedded, **attention):
        joined = [parts.pre_fc_norm_embedding(embedded), parts.pre_fc_norm_hidden(hidden)]
        return parts.norm(parts.layers[0](parts.fc(torch.cat(joined, -1)), **attention))

    return layer


def from_speculators(config, tensors):
    definitions = pytest.importorskip("speculators.models.mtp.model_definitions")
    converter = pytest.importorskip("speculators.convert.mtp.converter")
    layer, rename = definitions.Qwen35MTPLayer(config), converter.MTPConverter._remap_key
    layer.load_state_dict({rename(k).removeprefix("mtp_layers.0."): x for k, x in tensors.items()})
    return layer


@torch.no_grad()
def their_logits(folder, make_layer, hidden):
    """Each draft's output joins the states that the layer reads."""
    target, logits = load_reference(folder), []
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    layer = make_layer(target.config, {k: x for k, x in tensors.items() if k.startswith("mtp.")})
    hidden = torch.tensor(hidden)[None]
    for length in range(SEEN, SEEN + DRAFTS):
        embedded = target.model.embed_tokens(torch.tensor([TEXT[1 : length + 1]]))
        output = layer(
            hidden,
            embedded,
            position_embeddings=target.model.rotary_emb(hidden, torch.arange(length)[None]),
            attention_mask=torch.full((length, length), -torch.inf).triu(1)[None, None],
        )[:, -1:]
        hidden = torch.cat([hidden, output], 1)
        logits.append(target.lm_head(output)[0, 0].numpy())
    return logits


@pytest.mark.parametrize(
    "make_layer", [from_transformers, pytest.param(from_speculators, marks=pytest.mark.slow)]
)
def test_a_chains_logits_are_those_of_the_reference(make_layer, folder):
    hidden = states_and_logits(load_reference(folder), [TEXT[:SEEN]])[0][0, :, -1]
    with unrounded_heads():
        drafter, variables = MTP.bind(TargetModel.open(str(folder), "float32"))

    @jax.jit
    def chain(variables, tokens):
        bound, logits, last = drafter.bind(variables), [], jnp.array([SEEN - 1])
        metadata = AttentionMetadata.causal(jnp.zeros(1, jnp.int32), SEEN)
        seen = Observation(
            hidden[:, None], tokens[:SEEN], tokens[1 : SEEN + 1], metadata, last, True
        )
        text = Text(tokens[None], last + 2, jnp.array([True]))
        state, carry = bound.begin(bound.observe(drafter.new_state(1, 64), seen), text, DRAFTS)
        for number in range(DRAFTS):
            step = DraftStep(text, jnp.int32(number), tokens[None, SEEN + number], logits.append)
            _, state, carry = bound.draft(state, carry, step)
        return [each.values[0] for each in logits]

    found = chain(variables, jnp.array(TEXT))
    np.testing.assert_allclose(found, their_logits(folder, make_layer, hidden), atol=3e-4)


@pytest.mark.parametrize("mesh", [None, pytest.param("data=1,model=3", marks=pytest.mark.slow)])
def test_it_is_the_default_and_changes_no_token(folder, mesh):
    engine = Engine.load(folder, k=2, batch_size=1, max_length=160, dtype="float32", mesh=mesh)
    assert engine.config.drafter is MTP
    prompts, reference = ragged_prompts([3, 40]), load_reference(folder)
    expected = [greedy_tokens(reference, prompt, 20) for prompt in prompts]
    assert tokens_of(engine.generate(prompts, Sampling(20))) == expected


def test_a_checkpoint_without_it_gets_lookup_and_cannot_ask_for_it(tmp_path):
    write_tiny_model(tmp_path, "qwen3_5_text")
    assert Engine.load(tmp_path).config.drafter is LOOKUP
    with pytest.raises(SpecformerError, match="has no multi-token layer"):
        Engine.load(tmp_path, "mtp")
