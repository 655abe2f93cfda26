"""How many pages the pool has, and so how long a sequence can be."""

from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.step import StepFunctions
from specformer_jax.errors import SpecformerError, setting
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.memory import count_bytes, free_bytes, matrix_weights
from specformer_jax.models.mesh import DATA
from specformer_jax.ops.cache import CacheShape

# Positions past a sequence's end that a chain or a block of drafts may write.
LOOKAHEAD = 40
# The tokens that a call may decode before a window gives its old pages back.
WINDOW_GROWTH = 128
# Of the free memory. The rest is for activations and logits.
MAX_MEMORY = 0.85
# Of the pool, for recurrent states: those of running sequences, and those in the prefix cache.
RUNNING_STATES, SAVED_STATES = 0.4, 0.25
# A pool has room for the prefix cache of so many sequences, where memory allows.
CACHED_SEQUENCES = 32
# A chunk grows with a model's experts up to this factor. Streams wait while it is computed.
MAX_SPARSITY = 8


@dataclass(frozen=True)
class Defaults:
    # For each part of the data axis. A job gains little from a batch that only saves waiting.
    batch_size: int
    job_batch_size: int
    # Tokens a pass at which a dense model's arithmetic starts to cost more than its weights' bytes.
    ridge_tokens: int
    prefill_chunk: int
    memory_share: float
    # Free memory varies from run to run, and each size of pool has programs of its own.
    significant_bits: int
    # About how many a device reads while the host works on one call of a full batch.
    weights_per_host_turn: float


ON_A_CPU = Defaults(
    64,
    job_batch_size=16,
    ridge_tokens=36,
    prefill_chunk=36,
    memory_share=0.25,
    significant_bits=2,
    weights_per_host_turn=1e8,
)
ON_AN_ACCELERATOR = Defaults(
    64,
    job_batch_size=64,
    ridge_tokens=256,
    prefill_chunk=2048,
    memory_share=MAX_MEMORY,
    significant_bits=5,
    weights_per_host_turn=4e9,
)
# Without the kernels, a CPU's pool takes all its memory at once, and not as pages are first used.
MAX_BYTES_WITHOUT_KERNELS = 2**29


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
    ridge_tokens: int
    prefill_chunk: int
    # Of a token, on one device.
    token_bytes: int = 0
    # The widest sliding window among the target's layers, or 0.
    window: int = 0
    is_recurrent: bool = False
    # What a batch job keeps to, if that is less than `batch_size`.
    job_batch_size: int | None = None
    # Steps that the devices could take while the host works on one call of a full batch.
    steps_per_host_turn: int = 0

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
    def max_tokens_per_call(self) -> int:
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
    model, backend = functions.model.config, functions.model.compute.backend
    page_size, length = backend.attention.page_size, config.max_length or model.context
    costs, width = BlockBytes.of(functions), _pages_of(length, page_size)
    chunk = config.max_num_batched_tokens or _default_chunk(model, defaults)
    # A window, and what one call adds to it.
    in_reach = model.window + max(chunk, WINDOW_GROWTH) + page_size
    need = _SequenceNeed(costs, width, min(_pages_of(in_reach, page_size), width))
    rows = -(-config.batch_size // shards) if config.batch_size else defaults.batch_size

    default = _round_down(free * defaults.memory_share, defaults.significant_bits)
    if defaults is ON_A_CPU and not backend.allocates_lazily:
        default = min(default, MAX_BYTES_WITHOUT_KERNELS)
    wanted = need.bytes_for(rows if config.batch_size else 1, rows) if config.max_length else 0
    budget = _budget(config, free, default, wanted)

    spare = budget - (need.bytes_for(1, rows=1) if config.max_length else 0)
    if costs.slot and not config.batch_size:
        rows = min(rows, max(int(RUNNING_STATES * spare // (2 * costs.slot)), 1))
    # What the pool is capped at: the job that both limits describe, or a roomy prefix cache.
    is_sized_by_job = config.batch_size and config.max_length and config.kv_cache_gb is None
    sequences = rows if is_sized_by_job else max(2 * rows, CACHED_SEQUENCES)
    saved = 0
    if functions.is_recurrent:
        spare -= 2 * (rows - 1) * costs.slot
        saved = max(min(4 * sequences, int(SAVED_STATES * spare // costs.slot)), 1)
    for_pages = int(budget - (2 * rows + saved + 1) * costs.slot)
    pages, window_pages = _split(for_pages, need, sequences, config)

    holds_a_window = not model.window or window_pages > need.window_pages
    fitting = pages if holds_a_window else min(pages, window_pages)
    longest = min((fitting - 1) * page_size - LOOKAHEAD, length)
    if longest < (config.max_length or 2):
        raise _too_small(config, need.bytes_for(1, rows), budget, longest)
    return PoolSize(
        shards=shards,
        shape=CacheShape(pages, max(window_pages, 1), 1 + rows + saved),
        page_size=page_size,
        batch_size=config.batch_size or rows * shards,
        max_length=longest,
        ridge_tokens=defaults.ridge_tokens,
        prefill_chunk=chunk,
        token_bytes=(costs.page + costs.window_page) // page_size,
        window=model.window,
        is_recurrent=functions.is_recurrent,
        job_batch_size=None if config.batch_size else min(rows, defaults.job_batch_size) * shards,
        steps_per_host_turn=int(defaults.weights_per_host_turn / matrix_weights(model, 1)),
    )


@dataclass(frozen=True)
class _SequenceNeed:
    """The pages of one sequence at the length limit."""

    costs: BlockBytes
    pages: int
    window_pages: int

    def bytes_for(self, sequences: int, rows: int) -> int:
        """With the null blocks, one saved state, and a call's copy of its rows' states."""
        costs = self.costs
        pages = (1 + sequences * self.pages) * costs.page
        window_pages = (1 + sequences * self.window_pages) * costs.window_page
        return pages + window_pages + (2 * rows + 2) * costs.slot


def _default_chunk(model: ModelConfig, defaults: Defaults) -> int:
    """An expert sees only some of a chunk's tokens, and needs as many as a dense layer."""
    experts = [layer.experts for layer in model.layers if layer.experts]
    sparsity = max((each.count // each.per_token for each in experts), default=1)
    return max(defaults.prefill_chunk, defaults.ridge_tokens * min(sparsity, MAX_SPARSITY))


def _budget(config: EngineConfig, free: float, default: int, wanted: int) -> float:
    """`wanted` is what the user's limits need. They are met if the memory is there."""
    if config.kv_cache_gb is None:
        most = _round_down(free * MAX_MEMORY, ON_AN_ACCELERATOR.significant_bits)
        return max(default, min(wanted, most))
    if config.kv_cache_gb * 1e9 > free:
        raise SpecformerError(
            f"A KV cache of {config.kv_cache_gb:g} GB does not fit, since {free / 1e9:.1f} GB is "
            f"free on a device. Lower {setting('kv_cache_gb')}."
        )
    return config.kv_cache_gb * 1e9


def _split(room: int, need: _SequenceNeed, sequences: int, config: EngineConfig) -> tuple[int, int]:
    """So many bytes as pages and window pages, for at most so many sequences."""
    costs, window_pages, most_pages = need.costs, 0, 1 + sequences * need.pages
    if costs.window_page:
        # As many as the other pages, or fewer if that makes room for the context.
        alike = room // (costs.page + costs.window_page)
        beside_context = (room - (1 + need.pages) * costs.page) // costs.window_page
        fewest = max(0 if config.max_length else alike // 2, 1 + need.window_pages)
        window_pages = min(max(beside_context, fewest), alike, 1 + sequences * need.window_pages)
    if not costs.page:  # Pages that hold nothing still name the prefixes.
        return most_pages, window_pages
    pages = (room - window_pages * costs.window_page) // costs.page
    return pages if config.kv_cache_gb else min(pages, most_pages), window_pages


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
