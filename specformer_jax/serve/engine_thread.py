"""The thread that owns the engine, and the tickets by which the event loop talks to it."""

import asyncio
import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from specformer_jax.engine.engine import Engine
from specformer_jax.engine.sequence import Delta, Sequence, SequenceError
from specformer_jax.engine.speculation.memory import Sharing
from specformer_jax.errors import SpecformerError
from specformer_jax.protocol.model_defaults import serving_defaults
from specformer_jax.protocol.request import Request
from specformer_jax.serve.errors import ApiError
from specformer_jax.serve.metrics import Metrics

log = logging.getLogger(__name__)

SECONDS_BETWEEN_RECOVERIES = 1.0
# A step takes a second or less, and a few for a large model's prefill on a CPU.
SECONDS_UNTIL_STUCK = 60.0
SECONDS_FOR_THE_LAST_STEP = 3.0


class Update(NamedTuple):
    # Read from it only what is settled by its first token: the engine's thread goes on with it.
    sequence: Sequence
    delta: Delta


class Ticket:
    """One HTTP request's sequences. Iterating gives their updates. Only the loop changes it."""

    def __init__(self, requests: list[Request], arrival: float) -> None:
        self.requests, self.arrival = requests, arrival
        self.unfinished = len(requests)
        self.has_tokens = False
        self.events: asyncio.Queue[Update | ApiError | None] = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[Update]:
        async for update in self.updates(patience=None):
            if update is not None:
                yield update

    async def updates(self, patience: float | None) -> AsyncIterator[Update | None]:
        """With a None for every `patience` seconds that bring none."""
        while True:
            try:
                async with asyncio.timeout(patience):
                    event = await self.events.get()
            except TimeoutError:
                yield None
                continue
            if event is None:
                return
            if isinstance(event, ApiError):
                raise event
            yield event


class EngineThread:
    """Making one compiles everything. `submit` and `cancel` are for the event loop."""

    def __init__(self, engine: Engine, max_queue: int, shares_answers: bool = False) -> None:
        # Accepted drafts would let one client probe another's answers.
        engine.core.sharing = Sharing.ALL if shares_answers else Sharing.BY_KEY
        self.defaults = serving_defaults(engine.model.folder, engine.model.config.context)
        self.metrics = Metrics(engine.core)  # Early, so that it counts the compilations.
        engine.core.warm_up_for_serving()
        with contextlib.suppress(SpecformerError):  # Then a request that needs it is told.
            engine.core.grammars  # noqa: B018
        self.engine, pool = engine, engine.core.pool
        self.batch_size, self.max_length = pool.batch_size, pool.max_length
        self._healthy = True
        self._step_began = math.inf  # While the engine waits for work.
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self.capacity, self._taken = self.batch_size + max_queue, 0
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopping = False
        self._tickets: dict[Sequence, Ticket] = {}  # Only the engine's thread uses this.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._loop = asyncio.get_running_loop()
        self._thread.start()
        try:
            yield
        finally:
            self._orders.put(partial(setattr, self, "_stopping", True))
            self._thread.join(SECONDS_FOR_THE_LAST_STEP)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def status(self) -> Literal["ok", "recovering", "stuck"]:
        if time.monotonic() - self._step_began > SECONDS_UNTIL_STUCK:
            return "stuck"
        return "ok" if self._healthy else "recovering"

    def submit(self, requests: list[Request], arrival: float) -> Ticket:
        if len(requests) > self.capacity:
            raise ApiError(400, f"'n' is too large: {self.capacity} choices fit in all.", "n")
        self.check_room(len(requests))
        self._taken += len(requests)
        ticket = Ticket(requests, arrival)
        self._orders.put(partial(self._start, ticket))
        return ticket

    def check_room(self, count: int) -> None:
        if self.status == "stuck":
            raise ApiError(503, "The engine is stuck in a step. Restart the server.")
        if self._taken + count > self.capacity:
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")

    def cancel(self, ticket: Ticket) -> None:
        """Frees whatever sequences the ticket still has."""
        if ticket.unfinished:
            self._orders.put(partial(self._drop, ticket))
            self._receive([(ticket, ApiError(499, "The client has left."))])

    def _receive(self, events: list[tuple[Ticket, Update | ApiError]]) -> None:
        for ticket, event in events:
            if not ticket.unfinished:
                continue
            ticket.events.put_nowait(event)
            if isinstance(event, ApiError):
                self._release(ticket, ticket.unfinished, event.status)
                continue
            waited = time.monotonic() - ticket.arrival
            if not ticket.has_tokens:
                ticket.has_tokens = True
                self.metrics.first_token.observe(waited)
            if event.delta.completion:
                self._release(ticket, 1, 200)
                if not ticket.unfinished:
                    self.metrics.whole_request.observe(waited)

    def _release(self, ticket: Ticket, count: int, status: int) -> None:
        self._taken -= count
        ticket.unfinished -= count
        if not ticket.unfinished:
            ticket.events.put_nowait(None)
            self.metrics.requests.labels(status).inc()

    # All below runs on the engine's thread.

    def _work(self) -> None:
        while not self._stopping:
            try:
                self._step_began = math.inf
                self._obey_orders()
                self._step_began = time.monotonic()
                if not self._healthy and not self._stopping:
                    self.engine.core.warm_up_for_serving()
                    self._healthy = True
                gained = self.engine.core.step()
                self._send([(self._tickets[each], Update(each, each.delta())) for each in gained])
                for sequence in gained:
                    if sequence.finish_reason:
                        del self._tickets[sequence]
            except SequenceError as error:
                status = 400 if error.sequence.failure else 500  # A grammar is the client's.
                if status == 500:
                    log.error("%s", error)
                self._drop(ticket := self._tickets[error.sequence])
                self._send([(ticket, ApiError(status, str(error)))])
            except Exception:
                log.exception("The engine failed. Its requests get a 500, and it starts afresh.")
                self._fail_all()

    def _obey_orders(self) -> None:
        """Waits for one if there is nothing else to do."""
        timeout = None if self._healthy else SECONDS_BETWEEN_RECOVERIES
        with contextlib.suppress(queue.Empty):
            self._orders.get(block=not self.engine.core.busy, timeout=timeout)()
            while True:
                self._orders.get_nowait()()

    def _start(self, ticket: Ticket) -> None:
        for request in ticket.requests:
            sequence = self.engine.core.add_request(request, is_streamed=True, group=ticket)
            self._tickets[sequence] = ticket

    def _drop(self, ticket: Ticket) -> None:
        for sequence in [sequence for sequence, owner in self._tickets.items() if owner is ticket]:
            self.engine.core.abort(sequence)
            del self._tickets[sequence]

    def _fail_all(self) -> None:
        self._healthy = False
        self.engine.core.abort_all()
        self.engine.core.release()
        message = "The engine failed. The server's log says why."
        self._send([(ticket, ApiError(500, message)) for ticket in self._tickets.values()])
        self._tickets.clear()

    def _send(self, events: list[tuple[Ticket, Update | ApiError]]) -> None:
        """All at once, so that the event loop wakes once for each step."""
        with contextlib.suppress(RuntimeError):  # The server has stopped without this step.
            self._loop.call_soon_threadsafe(self._receive, events)
