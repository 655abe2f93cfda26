"""What the host writes to the devices' table of sequences: newcomers, and pages that changed."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Int

from specformer_jax.engine.kv_cache.block_manager import BlockTable
from specformer_jax.engine.kv_cache.pool_size import PoolSize
from specformer_jax.engine.schedule import Running
from specformer_jax.engine.sequence import Sequence
from specformer_jax.engine.speculation.memory import LONGEST_NGRAM
from specformer_jax.engine.state import BatchState, Blocks, Sources
from specformer_jax.ops.cache import NULL_PAGE
from specformer_jax.sampling.metadata import SamplingMetadata
from specformer_jax.sampling.params import Sampling
from specformer_jax.sampling.processors import LogitsProcessors

EDITS_PER_CALL = 128
Edits = Int[np.ndarray, "edits 4"]

_IDLE = Sampling(seed=0)


def idle_batch(size: PoolSize, rows: int) -> BatchState:
    """On the host, to be filled in. Its rows hold the null blocks, and so change nothing."""
    return BatchState(
        blocks=_no_blocks(size, rows),
        tokens=np.zeros((rows, size.capacity), np.int32),
        length=np.full(rows, 2, np.int32),  # A drafter looks two tokens back.
        limit=np.zeros(rows, np.int32),
        live=np.zeros(rows, bool),
        sampling=SamplingMetadata.of([_IDLE] * rows),
        sources=Sources.none(rows),
        processors=LogitsProcessors.none(rows),
        ignores_end=np.zeros(rows, bool),
        steps=np.zeros(rows, np.int32),
    )


def empty_table(size: PoolSize) -> BatchState:
    return idle_batch(size, size.shards * (1 + size.shard_batch_size))


def admission(size: PoolSize, running: Running) -> tuple[Int[np.ndarray, " shards"], BatchState]:
    """A place and a row for each part of the data axis. The other parts write their idle row."""
    sequence, row = running.sequence, running.shard
    places, batch = np.zeros(size.shards, np.int32), idle_batch(size, size.shards)
    places[row] = running.place
    _fill_blocks(batch.blocks, row, running.blocks)
    _fill_sources(batch, row, sequence)
    _fill_processors(batch.processors, row, sequence)
    ids = sequence.all_tokens.ids
    batch.tokens[row, : len(ids)] = ids
    batch.length[row], batch.ignores_end[row] = len(ids), sequence.ignores_end
    settings = [sequence.request.sampling if place else _IDLE for place in places]
    running.sent_pages = [*running.blocks.pages], [*running.blocks.window_pages]
    return places, batch._replace(sampling=SamplingMetadata.of(settings))


def no_edits(size: PoolSize) -> Edits:
    """Each writes the null page to the idle row."""
    return np.zeros((size.shards * EDITS_PER_CALL, 4), np.int32)


def page_edits(size: PoolSize, sequences: Iterable[Running]) -> Iterator[Edits]:
    """What has changed since these were last sent."""
    changes: list[list[tuple[int, ...]]] = [[] for _ in range(size.shards)]
    for running in sequences:
        pages = running.blocks.pages, running.blocks.window_pages
        if running.sent_pages is None or pages == running.sent_pages:
            continue
        columns = itertools.zip_longest(*pages, *running.sent_pages, fillvalue=NULL_PAGE)
        changes[running.shard] += [
            (running.place, column, page, window_page)
            for column, (page, window_page, *sent) in enumerate(columns)
            if [page, window_page] != sent
        ]
        running.sent_pages = [*pages[0]], [*pages[1]]
    for start in range(0, max(map(len, changes)), EDITS_PER_CALL):
        edits = no_edits(size)
        for own, all_own in zip(np.split(edits, size.shards), changes, strict=True):
            if part := all_own[start : start + EDITS_PER_CALL]:
                own[: len(part)] = part
        yield edits


def unpublished_blocks(size: PoolSize, running: Running) -> Blocks:
    """A row for each part of the data axis, with what no other sequence can share."""
    blocks, published = _no_blocks(size, size.shards), running.blocks.computed // size.page_size
    _fill_blocks(blocks, running.shard, running.blocks)
    blocks.pages[:, :published] = blocks.window_pages[:, :published] = NULL_PAGE
    return blocks


def _no_blocks(size: PoolSize, rows: int) -> Blocks:
    return Blocks(
        slot=np.zeros(rows, np.int32),
        pages=np.zeros((rows, size.table_width), np.int32),
        # Never empty, since JAX would then forget how it is sharded.
        window_pages=np.zeros((rows, size.table_width if size.window else 1), np.int32),
    )


def _fill_blocks(blocks: Blocks, row: int, table: BlockTable) -> None:
    blocks.slot[row] = table.slot
    blocks.pages[row, : len(table.pages)] = table.pages
    blocks.window_pages[row, : len(table.window_pages)] = table.window_pages


def _fill_sources(batch: BatchState, row: int, sequence: Sequence) -> None:
    """The text may overwrite a long prediction, but only where it has passed it."""
    prompt, prediction = sequence.request.prompt, sequence.request.prediction
    batch.sources.scope[row], batch.sources.prompt_length[row] = sequence.scope, len(prompt)
    if prediction:
        batch.sources.prediction_length[row] = len(prediction)
        # After the prompt's end, so that its first tokens match as surely as the later ones.
        predicted = [*prompt[-LONGEST_NGRAM:], *prediction]
        batch.tokens[row, -len(predicted) :] = predicted


def _fill_processors(processors: LogitsProcessors, row: int, sequence: Sequence) -> None:
    request, sampling = sequence.request, sequence.request.sampling
    bias, scores_answer = sampling.logit_bias, sampling.logprobs is not None
    has_penalty = sampling.frequency_penalty or sampling.presence_penalty
    has_penalty = has_penalty or sampling.repetition_penalty != 1
    processors.applies[row] = bool(has_penalty or bias or scores_answer)
    processors.answer_start[row] = len(request.prompt)
    processors.min_length[row] = len(request.prompt) + sampling.min_tokens
    processors.frequency_penalty[row] = sampling.frequency_penalty
    processors.presence_penalty[row] = sampling.presence_penalty
    processors.biased_tokens[row, : len(bias)] = list(bias)
    processors.bias[row, : len(bias)] = list(bias.values())
    processors.scores_answer[row] = scores_answer
