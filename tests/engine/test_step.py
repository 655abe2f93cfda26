"""The step, fed with drafts that are as right or as wrong as a script says."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specformer_jax import Sampling
from specformer_jax.drafters.base import Drafter, DrafterSettings
from specformer_jax.engine.programs import Programs
from specformer_jax.engine.speculation.budget import DraftBudget, StepShape
from specformer_jax.engine.state import NO_TOKEN, BatchState, Blocks, Sources, Weights
from specformer_jax.engine.step import MOST_STEPS, StepFunctions
from specformer_jax.models.transformer import Transformer
from specformer_jax.ops.cache import consecutive_pages
from specformer_jax.sampling.metadata import SamplingMetadata
from specformer_jax.sampling.sampler import Draft
from tests.support.checkpoints import TURN_END

BATCH, K, BUDGET, LONGEST_PROMPT, LONGEST_ANSWER = 3, 4, 2, 12, 30
# Common in the tiny model's answers, so that ends fall anywhere in a block.
END_TOKENS = (TURN_END, *b"HJg")


class Scripted(Drafter):
    def draft(self, state, carry, step):
        position = (step.text.length + step.number)[:, None]
        script = Draft(*(self.get_variable("script", name) for name in Draft._fields))
        return Draft(*(jnp.take_along_axis(x, position, 1)[:, 0] for x in script)), state, carry


class Machine:
    """The compiled programs, driven without a scheduler. Its cache is never cleared."""

    def __init__(self, model, shape):
        config = replace(model.config, end_tokens=END_TOKENS)
        drafter = Scripted(DrafterSettings(kind="scripted"), config, model.compute)
        programs = Programs(StepFunctions(Transformer(config, model.compute), drafter), model.mesh)
        page_size = model.compute.backend.attention.page_size
        shape_of_pool, table = consecutive_pages(
            BATCH, LONGEST_PROMPT + LONGEST_ANSWER + K, page_size
        )
        self._blocks = Blocks(np.zeros(BATCH, np.int32), table, table)
        self.capacity = table.shape[1] * page_size
        self._params, self._cache = model.params, programs.new_cache(shape_of_pool)()
        self._prefill = programs.prefill(BATCH * LONGEST_PROMPT)
        self._decode = programs.decode(shape)
        self.shape, self._budget = shape, DraftBudget.of(shape, per_row=BUDGET)

    def decode(self, requests, scripts, seed):
        """For each request: the tokens that each pass gave, and how many drafts it read."""
        confidence = np.random.default_rng(seed).random((BATCH, self.capacity), np.float32)
        script = {"token": self._padded(scripts), "confidence": confidence}
        weights, batch = Weights(self._params, {"script": script}), self._batch(requests, [[]] * 3)
        self._cache, first = self._prefill(
            weights, self._cache, batch, batch.length * 0, batch.length, None
        )
        blocks, verified = (
            [[[token]] for token in first.token.tolist()],
            [[] for _ in requests],
        )
        while (batch := self._batch(requests, blocks)).live.any():
            self._cache, output = self._decode(
                weights, self._cache, batch, self._budget, MOST_STEPS
            )
            output = jax.device_get(output)
            for step, row in zip(*np.nonzero(output.tokens[..., 0] != NO_TOKEN), strict=True):
                blocks[row].append([t for t in output.tokens[step, row].tolist() if t != NO_TOKEN])
                verified[row].append(output.verified[step, row])
        return blocks, verified

    def _batch(self, requests, blocks):
        answers = [[token for block in own for token in block] for own in blocks]
        texts = [[*r.prompt, *answer] for r, answer in zip(requests, answers, strict=True)]
        length = np.array([len(text) for text in texts], np.int32)
        limit = np.array([request.limit for request in requests], np.int32)
        live = (length < limit) & [not set(answer) & set(END_TOKENS) for answer in answers]
        sampling = SamplingMetadata.of([request.sampling for request in requests])
        return BatchState(
            self._blocks, self._padded(texts), length, limit, live, sampling, Sources.none(BATCH)
        )

    def _padded(self, texts):
        return np.array([[*text, *[0] * (self.capacity - len(text))] for text in texts], np.int32)


@pytest.fixture(scope="module", params=[None, BATCH * BUDGET], ids=["fixed", "shared"])
def machine(request, model):
    return Machine(model, StepShape(BATCH, K, request.param))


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


def expected_blocks(answer, errors, verified):
    """Each pass keeps the right drafts and one token more, up to the first end token."""
    end = next((i + 1 for i, token in enumerate(answer) if token in END_TOKENS), len(answer))
    blocks, start = [answer[:1]], 1
    while start < end:
        k = verified[len(blocks) - 1]
        right = next((j for j, error in enumerate(errors[start : start + k]) if error), k)
        blocks.append(answer[start : min(start + right + 1, end)])
        start += right + 1
    return blocks


@settings(max_examples=100)
@given(rows=sized_lists(ROW, BATCH), seed=st.integers(0, 99))
def test_any_drafts_give_plain_decoding_in_the_fewest_passes(machine, plain, rows, seed):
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
        expected.append((done.token_ids[: sampling.max_new_tokens], wrong))
    blocks, verified = machine.decode(requests, scripts, seed)
    assert blocks == [expected_blocks(*row, k) for row, k in zip(expected, verified, strict=True)]
    counts = [count for row in verified for count in row]
    assert sum(counts) <= BUDGET * len(counts) if machine.shape.drafts else set(counts) <= {K}
