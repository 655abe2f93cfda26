"""What the scheduler has decided for one call of the device."""

from dataclasses import dataclass

import numpy as np

from specformer_jax.engine.kv_cache.block_manager import BlockTable
from specformer_jax.engine.kv_cache.pool_size import PoolSize
from specformer_jax.engine.sequence import Sequence
from specformer_jax.engine.speculation.budget import Plan, StepShape
from specformer_jax.engine.speculation.memory import LONGEST_NGRAM
from specformer_jax.engine.state import BatchState, Blocks, Sources
from specformer_jax.sampling.metadata import SamplingMetadata
from specformer_jax.sampling.params import Sampling

_IDLE = Sampling(seed=0)


@dataclass(eq=False)
class Running:
    """A sequence that holds pages, on one part of the data axis."""

    sequence: Sequence
    shard: int
    blocks: BlockTable
    # Whether a prefill has given it a token. After a preemption, that must happen again.
    is_decoding: bool = False

    @property
    def uncomputed(self) -> int:
        return len(self.sequence.all_tokens) - self.blocks.computed

    @property
    def until_checkpoint(self) -> int:
        """The most tokens that its next call may compute."""
        # Its cap may have been lowered to what it already has.
        last = max(self.sequence.pauses_at - 1, len(self.sequence.all_tokens))
        return min([last, *self.blocks.checkpoints]) - self.blocks.computed


@dataclass(frozen=True)
class Schedule:
    # As many for each part of the data axis. None only fills the batch.
    rows: list[Running | None]
    # For each part, the states to copy from slot to slot before the pass.
    state_copies: list[list[tuple[int, int]]]

    @property
    def live(self) -> dict[int, Running]:
        return {row: running for row, running in enumerate(self.rows) if running}

    @property
    def sequences(self) -> list[Sequence | None]:
        return [running.sequence if running else None for running in self.rows]

    @property
    def has_processors(self) -> bool:
        return any(sequence.has_processors for sequence in self.sequences if sequence)

    def batch(self, size: PoolSize) -> BatchState:
        batch = idle_batch(size, len(self.rows))
        for row, running in self.live.items():
            ids = running.sequence.all_tokens.ids
            _fill(batch.blocks, row, running.blocks)
            _fill_sources(batch, row, running.sequence)
            batch.tokens[row, : len(ids)] = ids
            batch.length[row], batch.live[row] = len(ids), True
            batch.limit[row] = running.blocks.computed + running.until_checkpoint + 1
        settings = [each.request.sampling if each else _IDLE for each in self.sequences]
        return batch._replace(sampling=SamplingMetadata.of(settings))


@dataclass(frozen=True)
class Prefill(Schedule):
    """A chunk of prompts. Decoding sequences may come along with their last token.

    In each part, the rows that get a token come first.
    """

    # The tokens that each row computes.
    counts: list[int]


@dataclass(frozen=True)
class Decode(Schedule):
    plan: Plan
    # The plan's own, unless a plain step borrows the program of one with drafts.
    shape: StepShape
    most_steps: int


def idle_batch(size: PoolSize, rows: int) -> BatchState:
    """On the host, to be filled in. Its rows hold the null blocks, and so change nothing."""
    return BatchState(
        blocks=no_blocks(size, rows),
        tokens=np.zeros((rows, size.capacity), np.int32),
        length=np.full(rows, 2, np.int32),  # A drafter looks two tokens back.
        limit=np.zeros(rows, np.int32),
        live=np.zeros(rows, bool),
        sampling=SamplingMetadata.of([_IDLE] * rows),
        sources=Sources.none(rows),
    )


def no_blocks(size: PoolSize, rows: int) -> Blocks:
    return Blocks(
        slot=np.zeros(rows, np.int32),
        pages=np.zeros((rows, size.table_width), np.int32),
        window_pages=np.zeros((rows, size.table_width if size.window else 0), np.int32),
    )


def unpublished_blocks(size: PoolSize, running: Running) -> Blocks:
    """A row for each part of the data axis, with what no other sequence can share."""
    blocks, published = no_blocks(size, size.shards), running.blocks.computed // size.page_size
    _fill(blocks, running.shard, running.blocks)
    blocks.pages[:, :published] = blocks.window_pages[:, :published] = 0
    return blocks


def _fill_sources(batch: BatchState, row: int, sequence: Sequence) -> None:
    """The text may overwrite a long prediction, but only where it has passed it."""
    prompt, prediction = sequence.request.prompt, sequence.request.prediction
    batch.sources.scope[row], batch.sources.prompt_length[row] = sequence.scope, len(prompt)
    if prediction:
        batch.sources.prediction_length[row] = len(prediction)
        # After the prompt's end, so that its first tokens match as surely as the later ones.
        predicted = [*prompt[-LONGEST_NGRAM:], *prediction]
        batch.tokens[row, -len(predicted) :] = predicted


def _fill(blocks: Blocks, row: int, table: BlockTable) -> None:
    blocks.slot[row] = table.slot
    blocks.pages[row, : len(table.pages)] = table.pages
    blocks.window_pages[row, : len(table.window_pages)] = table.window_pages
