"""Sampling under logits processors, at a cost for only the sequences that ask for them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import AttentionMetadata, Backend
from specformer_jax.sampling.logprobs import Logprobs, logprobs_of
from specformer_jax.sampling.metadata import SamplingMetadata
from specformer_jax.sampling.params import MAX_BIASES
from specformer_jax.sampling.penalties import DraftedText, count_tokens, lower_repeats
from specformer_jax.sampling.sampler import sample

MASK_BITS = 32

# For each position that is sampled, a bit for each token: whether it is allowed.
Masks = UInt32[Array, "positions words"]
Sampled = tuple[Int[Array, " positions"], Logprobs]


class LogitsProcessors(NamedTuple):
    # Whether the row has a penalty, a bias or log probabilities.
    applies: Bool[Array, " rows"]
    answer_start: Int[Array, "rows 1"]
    # No end token is sampled while the text is shorter.
    min_length: Int[Array, " rows"]
    frequency_penalty: Float[Array, "rows 1"]
    presence_penalty: Float[Array, "rows 1"]
    # Unused places hold -1.
    biased_tokens: Int[Array, "rows biases"]
    bias: Float[Array, "rows biases"]
    scores_answer: Bool[Array, " rows"]

    @classmethod
    def none(cls, rows: int) -> "LogitsProcessors":
        """On the host, to be filled in."""
        fields: dict[str, Any] = {
            "applies": np.zeros(rows, bool),
            "answer_start": np.zeros((rows, 1), np.int32),
            "min_length": np.zeros(rows, np.int32),
            "frequency_penalty": np.zeros((rows, 1), np.float32),
            "presence_penalty": np.zeros((rows, 1), np.float32),
            "biased_tokens": np.full((rows, MAX_BIASES), -1, np.int32),
            "bias": np.zeros((rows, MAX_BIASES), np.float32),
            "scores_answer": np.zeros(rows, bool),
        }
        return cls(**fields)


def allow_all(positions: int, vocab_size: int) -> UInt32[np.ndarray, "positions words"]:
    return np.full((positions, -(-vocab_size // MASK_BITS)), 2**MASK_BITS - 1, np.uint32)


@dataclass(frozen=True)
class BatchSampler:
    """The settings and the text are those of the rows, and the masks those of the positions."""

    sampling: SamplingMetadata
    processors: LogitsProcessors
    text: DraftedText
    masks: Masks | None
    is_end: Callable[[Array], Array]
    backend: Backend

    @property
    def needs_only_argmax(self) -> Bool[Array, ""] | None:
        """Whether every row is greedy and has no processor. None: that is never so."""
        if self.masks is not None:
            return None
        may_not_end = self.text.length < self.processors.min_length
        is_greedy = self.sampling.temperature[:, 0] == 0
        return (is_greedy & ~self.processors.applies & ~may_not_end).all()

    def __call__(self, logits: Logits, metadata: AttentionMetadata) -> Sampled:
        """For a flat batch. All positions are sampled plainly, and those with processors again."""
        size, used = len(logits.values), metadata.used
        row = metadata.for_each_token(jnp.arange(len(metadata.start)))
        position = metadata.to_flat(metadata.index + 1)
        sampling = jax.tree.map(metadata.for_each_token, self.sampling)
        tokens = sample(_masked(logits, self.masks), sampling, position, self.backend, used)

        is_due = self.processors.applies[row] | (position < self.processors.min_length[row])
        due_so_far = jnp.cumsum(is_due & (jnp.arange(size) < (size if used is None else used)))
        # A CPU pays for each position, and an accelerator for each turn of the loop.
        at_once = 1 if self.backend.skips_padding else size

        def sample_again(turn: Array, results: Sampled) -> Sampled:
            index = (due_so_far <= turn * at_once + jnp.arange(at_once)[:, None]).sum(axis=1)
            values, own_row, own_position, masks = jax.tree.map(
                lambda x: x.at[index].get(mode="clip"), (logits.values, row, position, self.masks)
            )
            new = self._with_processors(
                replace(logits, values=values), own_row, own_position, masks
            )
            return jax.tree.map(lambda x, y: x.at[index].set(y, mode="drop"), results, new)

        turns = -(-due_so_far[-1] // at_once)
        return lax.fori_loop(0, turns, sample_again, (tokens, Logprobs.blank(size)))

    def _with_processors(
        self,
        raw: Logits,
        row: Int[Array, " positions"],
        position: Int[Array, " positions"],
        masks: Masks | None,
    ) -> Sampled:
        sampling, own = jax.tree.map(lambda x: x[row], (self.sampling, self.processors))
        counts = count_tokens(raw, self.text, row, position, own.answer_start)
        values = lower_repeats(_biased(raw, own), counts, sampling.repetition_penalty)
        values -= own.presence_penalty * (counts[1] > 0) + own.frequency_penalty * counts[1]
        logits = _masked(replace(raw, values=values), masks)

        is_early_end = (position < own.min_length)[:, None] & self.is_end(raw.tokens)
        going_on = logits.values + jnp.where(is_early_end, -jnp.inf, 0)
        if masks is not None:  # A complete grammar allows nothing but the end.
            going_on = jnp.where(logits.max(going_on) > -jnp.inf, going_on, logits.values)
        tokens = sample(replace(raw, values=going_on), sampling, position, self.backend)
        scores = lax.cond(
            own.scores_answer.any(),
            lambda: logprobs_of(tokens, raw),
            lambda: Logprobs.blank(len(row)),
        )
        return tokens, scores


def _biased(logits: Logits, processors: LogitsProcessors) -> Float[Array, "positions columns"]:
    def add(_: Array, values: Array) -> Array:
        column = processors.biased_tokens - logits.tokens[0]
        where = jnp.arange(len(values))[:, None], jnp.where(column >= 0, column, values.shape[-1])
        return values.at[where].add(processors.bias, mode="drop")

    turns = processors.bias.any().astype(jnp.int32)  # A conditional would copy the logits.
    return lax.fori_loop(0, turns, add, logits.values)


def _masked(logits: Logits, masks: Masks | None) -> Logits:
    """A NaN stays one, for the sampler to report."""
    if masks is None:
        return logits
    rows, columns = logits.values.shape
    bits = ((masks[..., None] >> jnp.arange(MASK_BITS, dtype=jnp.uint32)) & 1).reshape(rows, -1)
    if logits.axis:
        is_allowed = jnp.take(bits, logits.tokens, axis=1, mode="clip") == 1
    else:  # No gather, which is slow on a CPU.
        is_allowed = bits[:, :columns] == 1
    return replace(logits, values=logits.values + jnp.where(is_allowed, 0, -jnp.inf))
