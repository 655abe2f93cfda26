"""The decode step, and the pass over a prompt. Pure functions of one device's share."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from specformer_jax.drafters.base import Drafter, Observation, Text
from specformer_jax.engine.state import Memory, Rows
from specformer_jax.models.mesh import DATA
from specformer_jax.models.transformer import ModelOutput, Transformer
from specformer_jax.models.vocabulary import Logits
from specformer_jax.ops import AttentionMetadata, Backend
from specformer_jax.sampling.sampler import pick, pick_draft

LONGEST_BURST = 32
NO_TOKEN = -1

Block = Int[Array, "batch time"]


class Weights(NamedTuple):
    model: PyTree[Array]
    drafter: PyTree[Array]


@dataclass(frozen=True)
class Decoder:
    model: Transformer
    drafter: Drafter | None

    def step(
        self, weights: Weights, rows: Rows, memory: Memory, k: int
    ) -> tuple[Rows, Memory, Block]:
        """Drafts `k` tokens, verifies them in one pass, and keeps 1 to `k + 1`.

        Every kept token is the target model's own pick. At `k = 0` this is plain decoding.
        """
        drafts, memory = self._propose(weights, rows, memory, k)
        last_token = Text(rows.tokens, rows.length).tail(1)
        metadata = AttentionMetadata.causal(rows.length - 1, k + 1)
        result = self._forward(
            weights, jnp.concatenate([last_token, drafts], axis=1), memory, metadata
        )

        position = metadata.index + 1
        text = _put(rows.tokens, position[:, :k], drafts)
        picked = pick(
            self._logits(weights, result.final), rows.sampling, position, text, self._backend
        )

        ends = self._is_end(picked) | (position + 1 >= rows.limit[:, None])
        goes_on = (drafts == picked[:, :k]) & ~ends[:, :k]
        kept = jnp.cumprod(jnp.concatenate([rows.live[:, None], goes_on], axis=1), axis=1) > 0
        count = kept.sum(axis=1, dtype=jnp.int32)

        seen = Observation(result.hidden_states, picked, metadata.start, jnp.maximum(count - 1, 0))
        rows = rows._replace(
            tokens=_put(rows.tokens, position, picked),
            length=rows.length + count,
            live=rows.live & ~(kept & ends).any(axis=1),
        )
        return rows, self._observe(weights, memory, result, seen), jnp.where(kept, picked, NO_TOKEN)

    def burst(
        self, weights: Weights, memory: Memory, rows: Rows, steps: Int[Array, ""], k: int
    ) -> tuple[Memory, Int[Array, "batch longest_burst time"]]:
        """Up to `steps` steps without the host. It returns when a row ends, to be refilled."""

        def goes_on(carry: tuple[Array, Rows, Memory, Array]) -> Bool[Array, ""]:
            done, now, _, _ = carry
            return (done < steps) & (lax.psum((now.live != rows.live).sum(), DATA) == 0)

        def advance(carry: tuple[Array, Rows, Memory, Array]) -> tuple[Array, Rows, Memory, Array]:
            done, now, view, blocks = carry
            now, view, block = self.step(weights, now, view, k)
            return done + 1, now, view, blocks.at[:, done].set(block)

        blocks = jnp.full((len(rows.slot), LONGEST_BURST, k + 1), NO_TOKEN, jnp.int32)
        start = jnp.int32(0), rows, memory.view(rows), blocks
        _, _, view, blocks = lax.while_loop(goes_on, advance, start)
        return memory.merge(view, rows), blocks

    def prefill(
        self, weights: Weights, memory: Memory, rows: Rows, start: Int[Array, " batch"]
    ) -> tuple[Memory, Int[Array, " batch"]]:
        """Reads one chunk of each prompt. After a prompt's last chunk, gives its first token."""
        chunk, view = self._backend.prompt_chunk, memory.view(rows)
        metadata = AttentionMetadata.causal(start, chunk)
        result = self._forward(
            weights, jnp.take_along_axis(rows.tokens, metadata.index, 1), view, metadata
        )

        last, position = jnp.clip(rows.length - 1 - start, 0, chunk - 1), rows.length[:, None]
        final = jnp.take_along_axis(result.final, last[:, None, None], axis=1)
        first_token = lax.cond(
            (rows.live & (start + chunk >= rows.length)).any(),
            lambda: pick(
                self._logits(weights, final), rows.sampling, position, rows.tokens, self._backend
            ),
            lambda: jnp.zeros_like(position),
        )
        following = jnp.take_along_axis(
            _put(rows.tokens, position, first_token), metadata.index + 1, 1
        )
        view = self._observe(
            weights, view, result, Observation(result.hidden_states, following, start, last)
        )
        return memory.merge(view, rows), first_token[:, 0]

    def new_memory(self, slots: int, capacity: int) -> Memory:
        state = self.drafter.new_state(slots, capacity) if self.drafter else ()
        return Memory(self.model.new_caches(slots, capacity), state)

    @property
    def _backend(self) -> Backend:
        return self.model.compute.backend

    def _propose(
        self, weights: Weights, rows: Rows, memory: Memory, k: int
    ) -> tuple[Block, Memory]:
        if self.drafter is None or k == 0:
            return rows.tokens[:, :0], memory

        def pick_at(logits: Logits, j: int | Array) -> Array:
            return pick_draft(logits, rows.sampling, rows.length + j, self._backend)

        text = Text(rows.tokens, rows.length)
        drafts, state = self.drafter.apply(
            weights.drafter, memory.drafter, text, k, pick_at, method="propose"
        )
        # Even a broken drafter only costs time: the cache never sees an impossible token.
        return jnp.clip(drafts, 0, self.model.config.vocab_size - 1), memory._replace(drafter=state)

    def _forward(
        self, weights: Weights, tokens: Block, memory: Memory, metadata: AttentionMetadata
    ) -> ModelOutput:
        aux_layers = self.drafter.aux_layers if self.drafter else ()
        output = self.model(weights.model, tokens.ravel(), memory.caches, metadata, aux_layers)
        return ModelOutput(*map(metadata.to_rows, output[:2]), output.caches)

    def _logits(self, weights: Weights, final: Float[Array, "batch time width"]) -> Logits:
        return self.model.logits(weights.model, final)

    def _observe(
        self, weights: Weights, memory: Memory, result: ModelOutput, seen: Observation
    ) -> Memory:
        if self.drafter is None:
            return Memory(result.caches, ())
        state = self.drafter.apply(weights.drafter, memory.drafter, seen, method="observe")
        return Memory(result.caches, state)

    def _is_end(self, tokens: Block) -> Bool[Array, "batch time"]:
        return (tokens[..., None] == jnp.array(self.model.config.end_tokens, jnp.int32)).any(-1)


def _put(tokens: Int[Array, "batch capacity"], position: Block, values: Block) -> Array:
    return tokens.at[jnp.arange(len(tokens))[:, None], position].set(values, unique_indices=True)
