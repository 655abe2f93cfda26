"""What the default pool remembers."""

import numpy as np
import pytest

from specformer_jax import Engine, Sampling
from tests.support.checkpoints import write_tiny_model
from tests.support.engines import watch_compiler


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_ten_conversations_among_side_requests_find_their_earlier_turns(family, tmp_path):
    folder = write_tiny_model(tmp_path, family, max_position_embeddings=4096)
    engine, rng = Engine.load(folder, k=0), np.random.default_rng(0)

    def new(count):
        return rng.integers(32, 127, count).tolist()

    def answer(prompt):
        *_, last = engine.stream([prompt], Sampling(70, ignore_eos=True))
        return [*prompt, *last.completion.token_ids]

    conversations = [answer(new(600)) for _ in range(10)]
    with watch_compiler() as events:
        for number in [*range(10)] * 2:
            answer(new(int(rng.integers(1, 200))))
            prompt = [*conversations[number], *new(20)]
            conversations[number] = answer(prompt)
            assert engine.stats.reused_prompt_tokens >= 0.9 * len(prompt)
    assert not events
