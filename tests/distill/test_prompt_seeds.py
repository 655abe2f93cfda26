import re

import pytest

from specformer_jax.data.tokenizer import Tokenizer
from specformer_jax.distill.prompt_seeds import PromptSeed, SelfSource, write_prompts
from specformer_jax.distill.turns import Answerer
from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.engine import Engine
from specformer_jax.sampling.params import Sampling
from tests.support.checkpoints import TURN_END
from tests.support.corpora import open_model


def openings(count, seed=0):
    return list(SelfSource(path="self", limit=count, seed=seed).read())


def test_openings_are_varied_whole_and_seeded():
    drawn = openings(3000)
    assert len({opening.text for opening in drawn}) > 2500
    assert len({opening.text.split()[0] for opening in drawn}) > 80
    for opening in drawn:
        for text in (opening.text, *opening.endings, *opening.follow_ups, *opening.bridges):
            assert not re.search(r"<[a-z_]+>|\|", text)
    assert drawn[:50] == openings(50) != openings(50, seed=1)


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
    engine = Engine(
        open_model(str(tiny_model)), tokenizer, EngineConfig(batch_size=1, max_length=256)
    )
    opening = PromptSeed("here", text="Why", most_tokens=40, **fields)
    writer = write_prompts(opening, Answerer(engine, Sampling(), raw=False), 0)
    assert tokenizer.decode(next(writer).prompt) == "user\nWhy"
    with pytest.raises(StopIteration) as stop:
        for reply in replies:
            writer.send([TURN_END if byte == ord("$") else byte for byte in reply])
    assert [prompt.text for prompt in stop.value.value] == prompts
