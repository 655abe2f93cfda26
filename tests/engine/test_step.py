"""The step, fed with drafts that are as right or as wrong as a script says."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specformer_jax import Sampling
from specformer_jax.drafters.base import Drafter, DrafterSettings
from specformer_jax.engine.programs import Programs
from specformer_jax.engine.state import Rows
from specformer_jax.engine.step import LONGEST_BURST, NO_TOKEN, Decoder, Weights
from specformer_jax.models.transformer import Transformer
from specformer_jax.sampling.sampler import RowSampling
from tests.support.checkpoints import TURN_END

BATCH, K, LONGEST_PROMPT, LONGEST_ANSWER = 3, 4, 12, 30
# Common in the tiny model's answers, so that ends fall anywhere in a block.
END_TOKENS = (TURN_END, *b"HJg")


class Scripted(Drafter):
    def propose(self, state, text, k, pick):
        script = self.get_variable("script", "tokens")
        return jnp.take_along_axis(script, text.length[:, None] + jnp.arange(k), axis=1), state


class Machine:
    """The compiled programs, driven without a scheduler. Its memory is never cleared."""

    def __init__(self, model):
        config = replace(model.config, end_tokens=END_TOKENS)
        drafter = Scripted(DrafterSettings(kind="scripted"), config, model.compute)
        programs = Programs(Decoder(Transformer(config, model.compute), drafter), model.mesh)
        self.capacity = LONGEST_PROMPT + LONGEST_ANSWER + model.compute.backend.prompt_chunk
        self._params, self._memory = model.params, programs.new_memory(BATCH, self.capacity)()
        self._prefill, self._burst = programs.prefill(), programs.burst(K)

    def decode(self, requests, scripts):
        """For each request, the blocks of tokens that its passes gave."""
        weights = Weights(self._params, {"script": {"tokens": self._padded(scripts)}})
        rows, start = self._rows(requests, [[]] * BATCH), np.zeros(BATCH, np.int32)
        self._memory, first = self._prefill(weights, self._memory, rows, start)
        blocks = [[[token]] for token in first.tolist()]
        while (rows := self._rows(requests, blocks)).live.any():
            self._memory, burst = self._burst(weights, self._memory, rows, np.int32(LONGEST_BURST))
            for own, steps in zip(blocks, np.asarray(burst), strict=True):
                own += [step[step != NO_TOKEN].tolist() for step in steps if step[0] != NO_TOKEN]
        return blocks

    def _rows(self, requests, blocks):
        answers = [[token for block in own for token in block] for own in blocks]
        texts = [[*r.prompt, *answer] for r, answer in zip(requests, answers, strict=True)]
        length = np.array([len(text) for text in texts], np.int32)
        limit = np.array([request.limit for request in requests], np.int32)
        live = (length < limit) & [not set(answer) & set(END_TOKENS) for answer in answers]
        sampling = RowSampling.of([request.sampling for request in requests])
        return Rows(np.arange(BATCH), self._padded(texts), length, limit, live, sampling)

    def _padded(self, texts):
        return np.array([[*text, *[0] * (self.capacity - len(text))] for text in texts], np.int32)


@pytest.fixture(scope="module")
def machine(model):
    return Machine(model)


def sized_lists(elements, size):
    return st.lists(elements, min_size=size, max_size=size)


# Added to the right token, also to beyond the vocabulary at both ends.
ERRORS = st.sampled_from([1, -1, 1000, -1000])
ROW = st.tuples(
    st.lists(st.integers(32, 126), min_size=1, max_size=LONGEST_PROMPT),
    st.builds(
        Sampling,
        max_new_tokens=st.integers(1, LONGEST_ANSWER) | st.just(LONGEST_ANSWER),
        temperature=st.sampled_from([0.0, 1.0]),
        top_p=st.sampled_from([1.0, 0.8]),
        # With right drafts, a token that repeats within a block must count as seen.
        repetition_penalty=st.sampled_from([1.0, 1.5, 0.7]),
        seed=st.integers(0, 1000),
    ),
    st.just([0] * LONGEST_ANSWER)
    | sized_lists(ERRORS, LONGEST_ANSWER)
    | sized_lists(st.sampled_from([0, 0, 0, 1, -1000]), LONGEST_ANSWER),
)


def expected_blocks(answer, errors):
    """Each pass keeps the right drafts and one token more, up to the first end token."""
    end = next((i + 1 for i, token in enumerate(answer) if token in END_TOKENS), len(answer))
    blocks, start = [answer[:1]], 1
    while start < end:
        right = next((j for j, error in enumerate(errors[start : start + K]) if error), K)
        blocks.append(answer[start : min(start + right + 1, end)])
        start += right + 1
    return blocks


@settings(max_examples=150)
@given(rows=sized_lists(ROW, BATCH))
def test_any_drafts_give_plain_decoding_in_the_fewest_passes(machine, plain, rows):
    requests = [plain.request(ids, how, False, i) for i, (ids, how, _) in enumerate(rows)]
    # Uncapped, so that right drafts also run past a row's cap and past its end token.
    longer = [
        replace(r, sampling=replace(r.sampling, max_new_tokens=LONGEST_ANSWER)) for r in requests
    ]
    scripts, expected = [], []
    for (ids, sampling, errors), done in zip(rows, plain.complete(longer), strict=True):
        drafts = np.add(done.token_ids, errors[: len(done.token_ids)])
        scripts.append([*ids, *drafts])
        # The step moves an impossible draft into the vocabulary, where it may be right.
        wrong = np.clip(drafts, 0, plain.model.config.vocab_size - 1) != done.token_ids
        expected.append(expected_blocks(done.token_ids[: sampling.max_new_tokens], wrong))
    assert machine.decode(requests, scripts) == expected
