"""The engines of a sweep: one for each head, whose memory serves every `k`."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import psutil
from jax.sharding import Mesh

from specformer_jax.bench.runs import Run, time_run
from specformer_jax.data.tokenizer import Tokenizer
from specformer_jax.engine.engine import Engine
from specformer_jax.engine.loading import Depth, Draft, depths_for
from specformer_jax.engine.sequence import Request
from specformer_jax.engine.speculation_policy import DepthChooser
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.memory import free_bytes

# Enough for `auto` to have timed each of its depths.
WARM_UP_TOKENS = 32
SECONDS_BETWEEN_READINGS = 0.01


class Candidate:
    """`auto` starts with no remembered costs, so that no earlier run can sway it."""

    def __init__(
        self,
        model: TargetModel,
        tokenizer: Tokenizer,
        head: Draft,
        depths: Sequence[Depth],
        batch_size: int,
        length: int,
    ) -> None:
        self._choosers = {k: DepthChooser(depths_for(head, k)) for k in depths}
        self._compiled = sorted({k for each in self._choosers.values() for k in each.depths})
        self._size = batch_size, length
        before = bytes_in_use(model.mesh)
        self._engine = Engine(model, tokenizer, head, self._compiled[-1], batch_size)
        self.has_memory = False
        # The most that it added to the memory in use, by the end of its warm-up.
        self.footprint = max(bytes_in_use(model.mesh) - before, 0)

    def check_fits(self) -> None:
        self._engine.scheduler.sizer.size_for(*self._size)

    def run(self, k: Depth, requests: Sequence[Request]) -> Run:
        scheduler = self._engine.scheduler
        scheduler.chooser = DepthChooser(self._compiled)
        scheduler.reserve(*self._size)
        scheduler.chooser, self.has_memory = self._choosers[k], True
        return time_run(self._engine, requests)

    def warm_up(self, requests: Sequence[Request]) -> None:
        brief = [_capped(request, WARM_UP_TOKENS) for request in requests[: self._size[0]]]
        self.footprint += peak_growth(
            self._engine.model.mesh, lambda: [self.run(k, brief) for k in self._choosers]
        )

    def make_room(self, rivals: Sequence["Candidate"]) -> None:
        """Where memory is short, the candidates hold it in turns, and compile again at each."""
        needed = 2 * max(rival.footprint for rival in rivals)
        if not self.has_memory and free_bytes(self._engine.model.mesh) < needed:
            for rival in rivals:
                rival.release()

    def release(self) -> None:
        self._engine.scheduler.release()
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
