"""A checkpoint's multi-token layer, against what `make references` recorded from speculators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specformer_jax import Engine, Sampling, SpecformerError
from specformer_jax.drafters.base import DraftStep, Observation, Text
from specformer_jax.drafters.methods.lookup import LOOKUP
from specformer_jax.drafters.methods.mtp import MTP
from specformer_jax.models.loader import TargetModel
from specformer_jax.ops import AttentionMetadata
from tests.support.checkpoints import write_tiny_model
from tests.support.engines import ragged_prompts, tokens_of, unrounded_heads
from tests.support.pages import drafter_state
from tests.support.reference import greedy_tokens, load_reference


def test_a_chains_logits_are_those_of_speculators(references):
    stored = np.load("speculators-mtp/chain.npz")
    with unrounded_heads():
        drafter, variables = MTP.bind(TargetModel.open("speculators-mtp", "float32"))
    hidden = stored["hidden_states"][:, drafter.aux_layers]
    observed, drafts = len(hidden), len(stored["logits"])

    @jax.jit
    def chain(variables, tokens):
        bound, logits, last = drafter.bind(variables), [], jnp.array([observed - 1])
        metadata = AttentionMetadata.causal(jnp.zeros(1, jnp.int32), observed)
        seen = Observation(
            hidden, tokens[:observed], tokens[1 : observed + 1], metadata, last, True
        )
        text = Text(tokens[None], last + 2, jnp.array([True]))
        state, carry = bound.begin(bound.observe(drafter_state(drafter, 1, 64), seen), text, drafts)
        for number in range(drafts):
            step = DraftStep(
                text, jnp.int32(number), tokens[None, observed + number], logits.append
            )
            _, state, carry = bound.draft(state, carry, step)
        return [each.values[0] for each in logits]

    found = chain(variables, jnp.array(stored["text"]))
    np.testing.assert_allclose(found, stored["logits"], atol=2e-5)


@pytest.mark.parametrize("mesh", [None, pytest.param("data=1,model=3", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "family", [pytest.param("qwen3_5_text", marks=pytest.mark.slow), "qwen3_5_moe_text"]
)
def test_it_is_the_default_and_changes_no_token(tmp_path, family, mesh):
    folder = write_tiny_model(tmp_path, family, mtp_num_hidden_layers=1)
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


def test_another_family_is_refused_before_its_weights_are_downloaded(tmp_path):
    (write_tiny_model(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(SpecformerError, match="has no multi-token layer"):
        Engine.load(tmp_path, "mtp")
