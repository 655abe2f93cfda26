import re

import pytest

from specformer_jax.distill.prompt_seeds import PromptSeed, SelfSource, write_prompts
from specformer_jax.distill.turns import Answerer
from specformer_jax.engine.config import EngineConfig
from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import TURN_END
from tests.support.corpora import open_model


def draw(count, seed=0):
    return list(SelfSource(path="self", limit=count, seed=seed).read())


def test_prompt_seeds_are_varied_whole_and_seeded():
    drawn = draw(3000)
    assert len({prompt_seed.text for prompt_seed in drawn}) > 2500
    assert len({prompt_seed.text.split()[0] for prompt_seed in drawn}) > 80
    for prompt_seed in drawn:
        for text in (
            prompt_seed.text,
            *prompt_seed.endings,
            *prompt_seed.follow_ups,
            *prompt_seed.bridges,
        ):
            assert not re.search(r"<[a-z_]+>|\|", text)
    assert drawn[:50] == draw(50) != draw(50, seed=1)


@pytest.mark.parametrize(
    ("fields", "replies", "prompts"),
    [
        ({}, [b" is it$"], ["Why is it"]),
        ({}, [b" not? And wh"], ["Why not?"]),
        ({"until": "?", "endings": ("? A", "? B")}, [b" so? No.$"], ["Why so? A", "Why so? B"]),
        ({"least_tokens": 9, "bridges": (" B", " C")}, [b" a.$", b"e long.$"], ["Why a. Be long."]),
        ({"endings": ("x" * 256,)}, [b"$"], []),
    ],
)
def test_the_models_words_are_made_into_prompts(tiny_model, fields, replies, prompts):
    tokenizer = Tokenizer.load(tiny_model)
    model, config = open_model(str(tiny_model)), EngineConfig(batch_size=1, max_length=256)
    prompt_seed = PromptSeed("here", text="Why", most_tokens=40, **fields)
    writer = write_prompts(
        prompt_seed, Answerer(model, tokenizer, config, Sampling(), raw=False), 0
    )
    assert tokenizer.decode(next(writer).prompt) == "user\nWhy"
    with pytest.raises(StopIteration) as stop:
        for reply in replies:
            writer.send([TURN_END if byte == ord("$") else byte for byte in reply])
    assert [prompt.text for prompt in stop.value.value] == prompts
