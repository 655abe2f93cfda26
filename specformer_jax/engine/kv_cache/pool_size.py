"""How many pages the pool has, and so how long a sequence can be."""

import math
from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.step import StepFunctions
from specformer_jax.errors import SpecformerError, setting
from specformer_jax.models.memory import count_bytes, free_bytes
from specformer_jax.models.mesh import DATA
from specformer_jax.ops.cache import CacheShape

# Positions past a sequence's end that a chain or a block of drafts may write.
LOOKAHEAD = 40
# The tokens that a call may decode before a window gives its old pages back.
WINDOW_GROWTH = 128
# Of the free memory. The rest is for activations and logits.
MOST_MEMORY = 0.85
# Of the pool, for recurrent states: those of running sequences, and those in the prefix cache.
RUNNING_STATES, SAVED_STATES = 0.4, 0.25
# A pool has room for the prefix cache of so many sequences, where memory allows.
CACHED_SEQUENCES = 32


@dataclass(frozen=True)
class Defaults:
    # For each part of the data axis. A job gains little from a batch that only saves waiting.
    batch_size: int
    job_batch_size: int
    # Prompt tokens a pass: about where arithmetic starts to cost more than reading the weights.
    prefill_chunk: int
    memory_share: float
    # Free memory varies from run to run, and each size of pool has programs of its own.
    significant_bits: int


ON_A_CPU = Defaults(64, job_batch_size=16, prefill_chunk=36, memory_share=0.25, significant_bits=2)
ON_AN_ACCELERATOR = Defaults(64, 64, 256, MOST_MEMORY, significant_bits=5)
# Without the kernels, a CPU's pool takes all its memory at once, and not as pages are first used.
MOST_BYTES_WITHOUT_KERNELS = 2**29


@dataclass(frozen=True)
class PoolSize:
    """All that the programs' shapes depend on, beside the batch's width."""

    # The parts of the data axis. Each has a pool of this shape.
    shards: int
    shape: CacheShape
    page_size: int
    # The most sequences that run at once, and the most tokens of each.
    batch_size: int
    max_length: int
    prefill_chunk: int
    # Of a token, on one device.
    token_bytes: int = 0
    # The widest sliding window among the target's layers, or 0.
    window: int = 0
    is_recurrent: bool = False
    # What a batch job keeps to, if that is less than `batch_size`.
    job_batch_size: int | None = None

    @property
    def shard_batch_size(self) -> int:
        return -(-self.batch_size // self.shards)

    @property
    def table_width(self) -> int:
        return _pages_of(self.max_length, self.page_size)

    @property
    def capacity(self) -> int:
        return self.table_width * self.page_size

    @property
    def most_tokens_a_call(self) -> int:
        """That a sequence of a model with windows may gain."""
        return max(self.prefill_chunk, WINDOW_GROWTH)

    def holds_full_batch(self) -> bool:
        return self.shape.pages > self.shard_batch_size * self.table_width


@dataclass(frozen=True)
class BlockBytes:
    """On one device."""

    page: int
    window_page: int
    slot: int

    @classmethod
    def of(cls, functions: StepFunctions) -> "BlockBytes":
        # One trace tells the three apart, since only their own arrays have these lengths.
        shape = CacheShape(pages=2, window_pages=3, slots=5)
        arrays = jax.tree.leaves(jax.eval_shape(lambda: functions.new_cache(shape)))
        return cls(*(count_bytes([x for x in arrays if len(x) == n]) // n for n in shape))


def defaults_for(mesh: Mesh) -> Defaults:
    return ON_A_CPU if mesh.devices.flat[0].platform == "cpu" else ON_AN_ACCELERATOR


def plan_pool(functions: StepFunctions, mesh: Mesh, config: EngineConfig) -> PoolSize:
    """From the memory that is free now."""
    return size_pool(functions, config, defaults_for(mesh), mesh.shape[DATA], free_bytes(mesh))


def size_pool(
    functions: StepFunctions, config: EngineConfig, defaults: Defaults, shards: int, free: float
) -> PoolSize:
    model, costs = functions.model.config, BlockBytes.of(functions)
    backend = functions.model.compute.backend
    page_size, length = backend.attention.page_size, config.max_length or model.context
    rows = -(-config.batch_size // shards) if config.batch_size else defaults.batch_size
    width = _pages_of(length, page_size)
    # A window, and what one call adds to it.
    in_reach = model.window + max(defaults.prefill_chunk, WINDOW_GROWTH) + page_size
    window_width = min(_pages_of(in_reach, page_size), width)

    def bytes_for(sequences: int) -> int:
        pages = width * costs.page + window_width * costs.window_page
        return sequences * pages + costs.page + costs.window_page + (2 * rows + 2) * costs.slot

    if config.kv_cache_gb is not None:
        budget = config.kv_cache_gb * 1e9
        if budget > free:
            raise SpecformerError(
                f"A KV cache of {config.kv_cache_gb:g} GB does not fit, since {free / 1e9:.1f} GB "
                f"is free on a device. Lower {setting('kv_cache_gb')}."
            )
    else:
        budget = _round_down(free * defaults.memory_share, defaults.significant_bits)
        if defaults is ON_A_CPU and not backend.allocates_lazily:
            budget = min(budget, MOST_BYTES_WITHOUT_KERNELS)
        if config.max_length:  # Limits that the user has set are met, if the memory is there.
            most = _round_down(free * MOST_MEMORY, ON_AN_ACCELERATOR.significant_bits)
            budget = max(budget, min(bytes_for(rows if config.batch_size else 1), most))

    # A call works on a copy of its rows' states.
    if costs.slot and not config.batch_size:
        rows = min(rows, max(int(RUNNING_STATES * budget // (2 * costs.slot)), 1))
    is_sized_by_job = config.batch_size and config.max_length and config.kv_cache_gb is None
    sequences = rows if is_sized_by_job else max(2 * rows, CACHED_SEQUENCES)
    saved = 0
    if functions.is_recurrent:
        spare = max(budget - bytes_for(1), 0) if config.max_length else budget
        saved = max(min(4 * sequences, int(SAVED_STATES * spare // costs.slot)), 1)
    for_pages = budget - (2 * rows + saved + 1) * costs.slot

    most_pages = math.inf if config.kv_cache_gb else 1 + sequences * width
    window_pages = 0.0
    if model.window:
        # As many as the other pages, or fewer if that makes room for the context.
        alike = for_pages // (costs.page + costs.window_page)
        beside_context = (for_pages - (1 + width) * costs.page) // costs.window_page
        fewest = max(0 if config.max_length else alike // 2, 1 + window_width)
        window_pages = min(max(beside_context, fewest), alike, 1 + sequences * window_width)
    if costs.page:
        pages = min((for_pages - window_pages * costs.window_page) // costs.page, most_pages)
    else:  # Pages still name the prefixes.
        pages = 1 + sequences * width

    fitting = pages if not model.window or window_pages > window_width else min(pages, window_pages)
    longest = min(int(fitting - 1) * page_size - LOOKAHEAD, length)
    if longest < (config.max_length or 2):
        raise _too_small(config, bytes_for(1), budget, longest)
    return PoolSize(
        shards,
        CacheShape(int(pages), max(int(window_pages), 1), 1 + rows + saved),
        page_size,
        config.batch_size or rows * shards,
        longest,
        defaults.prefill_chunk,
        (costs.page + costs.window_page) // page_size,
        model.window,
        functions.is_recurrent,
        None if config.batch_size else min(rows, defaults.job_batch_size) * shards,
    )


def _too_small(config: EngineConfig, needed: int, budget: float, longest: int) -> SpecformerError:
    more = f"raise {setting('kv_cache_gb')}" if config.kv_cache_gb else "use more devices"
    if config.max_length and longest >= 2:
        return SpecformerError(
            f"A sequence of {config.max_length} tokens needs a KV cache of {needed / 1e9:.3g} GB a "
            f"device, and there is room for {budget / 1e9:.3g} GB. Lower {setting('max_length')} "
            f"to {longest}, or {more}."
        )
    return SpecformerError(
        f"A KV cache of {budget / 1e9:.3g} GB a device holds no sequence of this model. Lower "
        f"{setting('batch_size')}, or {more}."
    )


def _pages_of(length: int, page_size: int) -> int:
    return -(-(length + LOOKAHEAD) // page_size)


def _round_down(value: float, bits: int) -> int:
    dropped = max(int(value).bit_length() - bits, 0)
    return int(value) >> dropped << dropped
