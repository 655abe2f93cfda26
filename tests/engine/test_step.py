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
from specformer_jax.engine.kv_cache.pool_size import LOOKAHEAD, PoolSize
from specformer_jax.engine.programs import Programs
from specformer_jax.engine.sequence_table import Rows
from specformer_jax.engine.speculation.budget import DraftBudget, StepShape
from specformer_jax.engine.state import NO_TOKEN, Chunk, Weights
from specformer_jax.engine.step import MAX_STEPS, StepFunctions
from specformer_jax.engine.table_updates import empty_table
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
        page_size, length = (
            model.compute.backend.attention.page_size,
            LONGEST_PROMPT + LONGEST_ANSWER,
        )
        pool, self._pages = consecutive_pages(BATCH, length + LOOKAHEAD, page_size)
        self._size = PoolSize(1, pool, page_size, BATCH, length, 36, BATCH * LONGEST_PROMPT)
        self.capacity, self._params = self._size.capacity, model.params
        self._cache = programs.new_cache(pool)()
        self._prefill = programs.prefill(self._size.prefill_chunk)
        self._decode = programs.decode(shape)
        self.shape, self._budget = shape, DraftBudget.of(shape, per_row=BUDGET)

    def decode(self, requests, scripts, seed):
        """For each request: the tokens that each pass gave, and how many drafts it read."""
        confidence = np.random.default_rng(seed).random((BATCH, self.capacity), np.float32)
        script = {"token": self._padded(scripts), "confidence": confidence}
        weights, table = Weights(self._params, {"script": script}), self._table_of(requests)
        rows = Rows(np.int32([1, 2, 3]), np.int32([request.limit for request in requests]))
        chunk = Chunk(np.zeros(BATCH, np.int32), table.length[1:])
        self._cache, table, first = self._prefill(weights, self._cache, table, rows, chunk)
        blocks, verified = [[[token]] for token in first.token.tolist()], [[] for _ in requests]
        while True:
            inputs = weights, self._cache, table, rows, self._budget, np.int32([1, MAX_STEPS])
            self._cache, table, output = self._decode(*inputs)
            if not len((output := jax.device_get(output).taken()).tokens):
                return blocks, verified
            for step, row in zip(*np.nonzero(output.tokens[..., 0] != NO_TOKEN), strict=True):
                blocks[row].append([t for t in output.tokens[step, row].tolist() if t != NO_TOKEN])
                verified[row].append(output.proposal.verified[step, row])

    def _table_of(self, requests):
        table, prompts = empty_table(self._size), [request.prompt for request in requests]
        table.blocks.pages[1:], table.tokens[1:] = self._pages, self._padded(prompts)
        table.length[1:] = table.sources.prompt_length[1:] = list(map(len, prompts))
        table.processors.applies[1:] = True
        return table._replace(
            sampling=SamplingMetadata.of([Sampling(), *(r.sampling for r in requests)])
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
