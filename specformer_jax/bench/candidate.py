"""One engine of a sweep, and the memory that it takes."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import psutil
from jax.sharding import Mesh

from specformer_jax.bench.runs import Run, time_run
from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.engine import Engine
from specformer_jax.errors import SpecformerError, setting
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.memory import free_bytes
from specformer_jax.protocol.request import Request
from specformer_jax.tokenizer.tokenizer import Tokenizer

# So that similar sweeps share their programs.
LENGTH_STEP = 512
WARM_UP_TOKENS = 8
SECONDS_BETWEEN_READINGS = 0.01


class Candidate:
    """Its cache has one size throughout, so that no timing holds a compilation."""

    def __init__(
        self, model: TargetModel, tokenizer: Tokenizer, config: EngineConfig, rows: int, length: int
    ) -> None:
        before, length = bytes_in_use(model.mesh), length + -length % LENGTH_STEP
        fixed = replace(config, batch_size=rows, max_length=min(length, model.config.context))
        self._engine, self.has_memory = Engine(model, tokenizer, fixed), False
        # The most that it added to the memory in use, by the end of its warm-up.
        self.footprint = max(bytes_in_use(model.mesh) - before, 0)

    def check_fits(self) -> None:
        """A batch that had to take turns for pages would not be the batch that was asked for."""
        if not (pool := self._engine.core.pool).holds_full_batch():
            fitting = (pool.shape.pages - 1) // pool.table_width * pool.shards
            raise SpecformerError(
                f"The free memory holds no KV cache for {pool.batch_size} sequences of "
                f"{pool.max_length} tokens. Lower {setting('batch_size')} to {fitting}, or lower "
                f"{setting('max_new_tokens')}."
            )

    def run(self, requests: Sequence[Request]) -> Run:
        self._engine.core.warm_up(self._engine.batch_size)
        self.has_memory = True
        return time_run(self._engine, requests)

    def warm_up(self, requests: Sequence[Request]) -> None:
        brief = [_capped(request, WARM_UP_TOKENS) for request in requests[:2]]
        self.footprint += peak_growth(self._engine.model.mesh, lambda: self.run(brief))

    def make_room(self, rivals: Sequence["Candidate"]) -> None:
        """Where memory is short, the candidates hold it in turns."""
        needed = 2 * max(rival.footprint for rival in rivals)
        if not self.has_memory and free_bytes(self._engine.model.mesh) < needed:
            for rival in rivals:
                rival.release()

    def release(self) -> None:
        self._engine.core.release()
        self.has_memory = False


def _capped(request: Request, tokens: int) -> Request:
    cap = min(request.sampling.max_new_tokens, tokens)
    return replace(request, sampling=replace(request.sampling, max_new_tokens=cap))


def bytes_in_use(mesh: Mesh) -> int:
    """On one accelerator, or else in the whole process."""
    stats = mesh.local_devices[0].memory_stats()
    return stats["bytes_in_use"] if stats else psutil.Process().memory_info().rss


def peak_growth(mesh: Mesh, work: Callable[[], object]) -> int:
    """Polled, since neither JAX nor every system can reset its own record of the peak."""
    readings, done = [bytes_in_use(mesh)], threading.Event()

    def poll() -> None:
        while not done.wait(SECONDS_BETWEEN_READINGS):
            readings.append(bytes_in_use(mesh))

    threading.Thread(target=poll).start()
    try:
        work()
    finally:
        done.set()
    return max(*readings, bytes_in_use(mesh)) - readings[0]
