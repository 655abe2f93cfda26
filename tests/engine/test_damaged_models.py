"""Folders that disagree with themselves, and weights that are not finite."""

import json

import numpy as np
import pytest
import safetensors.numpy

from specformer_jax import Engine, Sampling, SpecformerError
from specformer_jax.engine.sequence import SequenceError
from specformer_jax.models.loader import TargetModel
from specformer_jax.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import CHATML, END_OF_TEXT, TURN_END, spoil_token, write_tiny_model
from tests.support.engines import make_engine, ragged_prompts, tokens_of

PROMPTS, SPOILT = ragged_prompts(), 200


@pytest.mark.parametrize(
    ("eos_token", "template", "expected"),
    [
        ("<|im_end|>", CHATML, {TURN_END}),
        ("<|endoftext|>", CHATML, {END_OF_TEXT, TURN_END}),
        (None, CHATML.replace("<|im_end|>", " <|im_end|>"), {TURN_END}),
        ("<|im_end|>", None, {TURN_END}),
        # A word of the text is no end token, and nor is a token that opens turns.
        (None, "{% for m in messages %}{{ m.role }}: {{ m.content }} # {% endfor %}", set()),
        (None, CHATML.replace("<|im_end|>", ""), set()),
    ],
)
def test_the_tokenizer_and_the_template_name_end_tokens(eos_token, template, expected, tmp_path):
    path = write_tiny_model(tmp_path) / "tokenizer_config.json"
    settings = {**json.loads(path.read_text()), "eos_token": eos_token, "chat_template": template}
    path.write_text(json.dumps(settings))
    assert set(Tokenizer.load(tmp_path).end_tokens) == expected


def test_an_answer_ends_with_its_turn_though_the_configs_name_another_token(plain, tmp_path):
    write_tiny_model(tmp_path, end_tokens=[END_OF_TEXT], eos_token_id=END_OF_TEXT)
    engine = Engine.load(tmp_path, k=0, batch_size=1, max_length=160, dtype="float32")
    answers = tokens_of(engine.generate(PROMPTS, Sampling(80)))
    assert answers == tokens_of(plain.generate(PROMPTS, Sampling(80)))
    assert any(answer[-1] == TURN_END for answer in answers)


@pytest.mark.parametrize(
    ("tensor", "value", "temperature"),
    [
        ("model.layers.1.mlp.down_proj.weight", np.nan, 0),
        ("model.layers.0.self_attn.k_proj.weight", np.nan, 0),
        ("model.layers.0.mlp.gate_proj.weight", np.inf, 1),
        ("lm_head.weight", np.nan, 1),
    ],
)
def test_one_weight_that_is_not_finite_is_an_error(tensor, value, temperature, tmp_path):
    path = write_tiny_model(tmp_path) / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors[tensor][3, 5] = value
    safetensors.numpy.save_file(tensors, path)
    engine = Engine.load(tmp_path, k=0, batch_size=1, max_length=160, dtype="float32")
    with pytest.raises(SpecformerError, match="NaN or infinite at token 1 of answer 0"):
        engine.generate(PROMPTS[2:], Sampling(8, temperature, seed=0))


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_it_spoils_neither_the_rows_beside_it_nor_its_slot(backend, plain, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECFORMER_BACKEND", backend)
    expected = tokens_of(plain.generate(PROMPTS, Sampling(20)))
    written = next(
        t for t in expected[1][1:] if not any(t in PROMPTS[i] + expected[i] for i in (0, 5))
    )
    folder = spoil_token(spoil_token(write_tiny_model(tmp_path), SPOILT), written)
    engine = make_engine(TargetModel.open(str(folder), "float32"), "none", k=0, batch_size=4)
    prompts = [PROMPTS[0], [SPOILT] * 25, PROMPTS[1], PROMPTS[5], *[PROMPTS[0], PROMPTS[5]] * 2]
    sequences, failed = [*map(engine.core.add_request, engine.requests(prompts, Sampling(20)))], []
    while engine.core.busy:
        try:
            engine.core.step()
        except SequenceError as error:
            failed.append(error.sequence)
    assert failed == sequences[1:3]
    assert failed[1].tokens == expected[1][: expected[1].index(written) + 1]
    assert [s.tokens for s in sequences if s not in failed] == [expected[0], expected[5]] * 3
