"""A smaller model with the same tokenizer drafts (Leviathan et al., arXiv:2211.17192)."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from specformer_jax.drafters.base import Drafter, DrafterSettings, DraftStep, Observation, Text
from specformer_jax.drafters.layers.lookahead import GUESSES, Lookahead
from specformer_jax.drafters.placement import place_weights
from specformer_jax.errors import SpecformerError
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.files import fetch_model
from specformer_jax.models.loader import ModelSource, TargetModel, choose_compute
from specformer_jax.models.memory import free_bytes, matrix_itemsize, weight_bytes
from specformer_jax.models.transformer import ModelOutput, Transformer
from specformer_jax.models.vocabulary import Logits
from specformer_jax.models.weights import loading_order
from specformer_jax.ops import AttentionMetadata, KVCache
from specformer_jax.sampling.sampler import Draft
from specformer_jax.tokenizer.tokenizer import Tokenizer

# Tokens a row and pass, when it catches up with steps that did not draft.
CATCH_UP_TOKENS = 16


class DraftModelState(NamedTuple):
    caches: tuple[PyTree, ...]
    # How many of the slot's positions hold true entries.
    read: Int[Array, " slot"]

    def recurrent_part(self) -> "DraftModelState":
        return self._replace(caches=tuple(() if isinstance(x, KVCache) else x for x in self.caches))

    def with_recurrent_part(self, part: "DraftModelState") -> "DraftModelState":
        pairs = zip(self.caches, part.caches, strict=True)
        return part._replace(caches=tuple(x if isinstance(x, KVCache) else y for x, y in pairs))


class DraftModel(Drafter):
    """It reads prompts along with the target, and answers only when it is asked to draft.

    So it costs nothing while no draft pays. After a step that accepted every draft it lags by one
    token, which its next first pass reads too. A recurrent state cannot unread a rejected draft, so
    a chain works on a copy, and the accepted tokens are read again.
    """

    config: ModelConfig

    uses_filters: ClassVar[bool] = True

    @nn.nowrap
    def new_state(self, slots: int, capacity: int) -> PyTree:
        caches = Transformer(self.config, self.compute).new_caches(slots, capacity)
        return DraftModelState(caches, jnp.full(slots, capacity, jnp.int32))

    def observe(self, state: PyTree, seen: Observation) -> PyTree:
        start, end = seen.metadata.start, seen.metadata.start + seen.last + 1
        if not seen.is_prefill:
            return state._replace(read=jnp.minimum(state.read, end))
        # A reused prefix may end with an answer that was never read.
        read = self._rewound(state.read, start)
        output = self._forward(state, seen.tokens, seen.metadata)
        in_step = read == start
        return DraftModelState(
            output.caches(in_step * seen.metadata.counts), jnp.where(in_step, end, read)
        )

    def begin(self, state: PyTree, text: Text, k: int) -> tuple[PyTree, PyTree]:
        def lag(state: DraftModelState) -> Int[Array, " rows"]:
            return text.live * (text.length - 1 - state.read)

        def catch_up(state: DraftModelState) -> DraftModelState:
            count = jnp.minimum(lag(state), CATCH_UP_TOKENS)
            index = state.read[:, None] + jnp.arange(CATCH_UP_TOKENS)
            return self._read(state, jnp.take_along_axis(text.tokens, index, axis=1), count)[1]

        state = state._replace(read=jnp.minimum(state.read, text.length - 1))
        state = lax.while_loop(lambda state: (lag(state) > 1).any(), catch_up, state)
        # A pass is saved only if every row's guess is right, so guesses pay for one row alone.
        if len(text.live) == 1 and not self.config.is_recurrent:
            return state, Lookahead.begin(text, min(self.config.vocab_size, self.target.vocab_size))
        return state, state.recurrent_part()

    def draft(self, state: PyTree, carry: PyTree, step: DraftStep) -> tuple[Draft, PyTree, PyTree]:
        if isinstance(carry, Lookahead):
            return self._draft_with_guesses(state, carry, step)
        final, ahead = self._read(state.with_recurrent_part(carry), *_unread(carry.read, step))
        state = ahead.with_recurrent_part(state) if self.config.is_recurrent else ahead
        return step.sample(self._logits(final)), state, ahead.recurrent_part()

    def _draft_with_guesses(
        self, state: DraftModelState, lookahead: Lookahead, step: DraftStep
    ) -> tuple[Draft, PyTree, PyTree]:
        unread, due = _unread(state.read, step)

        def read(_: Array, loop: tuple[PyTree, Lookahead]) -> tuple[PyTree, Lookahead]:
            new = loop[1].guessed_anew(step.text)
            guesses, size = (new.guesses >= 0).sum(), 2 + GUESSES
            tokens = jnp.concatenate([unread[0], jnp.zeros(GUESSES, jnp.int32)])
            tokens = lax.dynamic_update_slice(tokens, new.guesses[:GUESSES].clip(min=0), due)
            metadata = AttentionMetadata.ragged(state.read, due + guesses, size, size)
            output = self._forward(state._replace(caches=loop[0]), tokens, metadata)
            final = lax.dynamic_slice_in_dim(output.final, (due[0] - 1).clip(min=0), GUESSES + 1)
            return output.written, new._replace(logits=self._logits(final, guesses + 1).values)

        lookahead, was_guessed = lookahead.advanced(step)
        # A loop of at most one turn, since XLA would copy the caches for a conditional.
        caches, lookahead = lax.fori_loop(0, 1 - was_guessed, read, (state.caches, lookahead))
        values = lookahead.logits[lookahead.confirmed, None]
        draft = step.sample(Logits(values, jnp.arange(values.shape[1])))
        return draft, DraftModelState(caches, state.read + due), lookahead

    def _logits(
        self, final: Float[Array, "tokens width"], used: Int[Array, ""] | None = None
    ) -> Logits:
        return Transformer(self.config, self.compute).logits(self.variables["params"], final, used)

    def _rewound(
        self, read: Int[Array, " rows"], start: Int[Array, " rows"]
    ) -> Int[Array, " rows"]:
        """How much of what it has read still holds, when the text changes from `start` on."""
        return jnp.where(read <= start, read, 0 if self.config.is_recurrent else start)

    def _read(
        self, state: DraftModelState, tokens: Int[Array, "rows time"], count: Int[Array, " rows"]
    ) -> tuple[Float[Array, "rows width"], DraftModelState]:
        """The next `count` tokens of each row. Gives the final state of the last."""
        metadata = AttentionMetadata.ragged(state.read, count, tokens.shape[1], tokens.size)
        output = self._forward(state, metadata.to_flat(tokens), metadata)
        last = (metadata.offsets + count - 1).clip(min=0)
        return output.final[last], DraftModelState(output.caches(count), state.read + count)

    def _forward(
        self, state: DraftModelState, tokens: Int[Array, " tokens"], metadata: AttentionMetadata
    ) -> ModelOutput:
        model = Transformer(self.config, self.compute)
        return model(self.variables["params"], tokens, state.caches, metadata)


def _unread(
    read: Int[Array, " rows"], step: DraftStep
) -> tuple[Int[Array, "rows 2"], Int[Array, " rows"]]:
    """The one or two tokens that come before this draft, and how many they are."""
    count = step.text.live * (step.text.length + step.number - read)
    return jnp.where(count[:, None] == 2, step.text.tail(2), step.previous[:, None]), count


class DraftModelSettings(DrafterSettings):
    model: str


@dataclass(frozen=True)
class DraftModelSource:
    model: ModelSource

    @classmethod
    def open(cls, name: str, target: ModelSource, tokenizer: Tokenizer) -> Self:
        """Another tokenizer is refused before any weights are downloaded."""
        theirs = Tokenizer.load(fetch_model(name, None, weights=False).folder).tokens()
        ours = tokenizer.tokens()
        # Related models may differ in the tokens that they add at the end.
        if differing := [i for i in ours.keys() & theirs.keys() if ours[i] != theirs[i]]:
            i = min(differing)
            raise SpecformerError(
                f"The draft model {name} has another tokenizer than {target.name}: token {i} is "
                f"{theirs[i]!r} there, and {ours[i]!r} here. Choose a smaller model of that family."
            )
        source = cls(ModelSource.open(name, jnp.dtype(target.compute.precision).name))
        source._check_fits_beside(target)
        return source

    @property
    def settings(self) -> DrafterSettings:
        return DraftModelSettings(kind="draft model", depth=24, model=self.model.name)

    def bind(self, model: TargetModel) -> tuple[Drafter, PyTree[Array]]:
        """As with a head, a model axis splits each matrix by columns, whatever its heads."""
        config = self.model.config
        compute = choose_compute(config, model.mesh, jnp.dtype(model.compute.precision).name)
        compute = replace(compute, backend=compute.backend.for_drafts(), shards=1)
        params = place_weights(model, self.model.checkpoint, loading_order(config), compute)
        return DraftModel(self.settings, model.config, compute, config), {"params": params}

    def _check_fits_beside(self, target: ModelSource) -> None:
        own, theirs = (
            weight_bytes(config, target.compute.shards, matrix_itemsize(config, target.compute))
            for config in (self.model.config, target.config)
        )
        free = free_bytes(target.mesh) - (0 if isinstance(target, TargetModel) else theirs)
        if own > free:
            raise SpecformerError(
                f"The draft model {self.model.name} needs {own / 1e9:.1f} GB a device, and "
                f"{target.name} leaves {max(free, 0) / 1e9:.1f} GB. Choose a smaller one, or "
                "--head lookup."
            )
