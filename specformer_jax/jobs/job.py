"""One run over a job's tasks."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from specformer_jax.engine.engine import Engine
from specformer_jax.engine.sequence import Delta
from specformer_jax.engine.speculation.memory import Sharing
from specformer_jax.jobs.answer_file import AnswerFile
from specformer_jax.jobs.compare import Comparison, compare_with_plain
from specformer_jax.jobs.journal import JobSettings, holds_answers, with_digests
from specformer_jax.jobs.resume import Recovered, Recovery
from specformer_jax.jobs.rows import Truncations
from specformer_jax.jobs.tasks import Task
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.params import Sampling


class Job:
    """With `compares`, it keeps every request and answer in memory, for `compare`."""

    def __init__(self, engine: Engine, tasks: Iterator[Task], compares: bool) -> None:
        self._engine, self._tasks, self._compares = engine, tasks, compares
        # Both include the rows that an earlier run finished.
        self.done, self.truncations = 0, Truncations()
        if compares:  # Else the speed would depend on which prompts came before.
            engine.core.sharing = Sharing.NONE
        self._requests: list[Request] = []
        self._tokens: dict[int, list[int]] = {}

    @contextlib.contextmanager
    def open_file(
        self, path: Path, sampling: Sampling, begun: JobSettings | None, *, raw: bool, resume: bool
    ) -> Iterator[Callable[[Delta], None]]:
        """Gives the function that writes to it, and drops the tasks whose rows it has."""
        settings = JobSettings.of(self._engine, sampling, begun)
        tasks, found = with_digests(self._tasks, sampling), Recovered()
        with AnswerFile(path, settings) as file:
            if resume and holds_answers(path):
                recovery = Recovery(path, self._engine, settings, sampling, raw)
                found = recovery.run(tasks, self.truncations)
            self._tasks = file.start(tasks, found)
            self.done = found.written + len(found.entries.waiting)
            yield file.write

    def run(self, is_streamed: bool) -> Iterator[Delta]:
        compile_seconds = self._engine.stats.compile_seconds  # A run starts its stats anew.
        for delta in self._engine.run(self._start_tasks(), is_streamed):
            if delta.completion:
                self.done += 1
                self.truncations.finish(delta.index, delta.completion.finish_reason)
                if self._compares:
                    self._tokens[delta.index] = delta.completion.token_ids
            yield delta
        self._engine.stats.compile_seconds += compile_seconds

    def compare(self) -> Comparison | None:
        """None if this run kept no request."""
        if not self._requests:
            return None
        return compare_with_plain(self._engine, self._requests, self._tokens)

    def _start_tasks(self) -> Iterator[Request]:
        for task in self._tasks:
            self.truncations.start(task)
            if self._compares:
                self._requests.append(task.request)
            yield task.request
