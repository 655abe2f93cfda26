"""Answers as JSON Lines, in the input's order."""

import json
from collections import defaultdict
from collections.abc import Callable

from specformer_jax.engine.sequence import Completion, Delta, TokenLogprob
from specformer_jax.jobs.tasks import Task

ROW_FIELDS = ("id", "text", "token_ids", "finish_reason", "prompt_tokens", "steps")


def as_row(completion: Completion) -> str:
    row = {name: getattr(completion, name) for name in ROW_FIELDS}
    if completion.logprobs is not None:
        row["logprobs"] = [
            _as_entry(own) | {"top": list(map(_as_entry, own.top))} for own in completion.logprobs
        ]
    return json.dumps(row) + "\n"


def _as_entry(token: TokenLogprob) -> dict[str, object]:
    return {"token_id": token.token_id, "token": token.token, "logprob": token.logprob}


class InOrder:
    """Passes on the text of the earliest unfinished row at once, and holds later rows back."""

    def __init__(self, write: Callable[[str], object], first: int = 0) -> None:
        self.awaited = first
        self._write = write
        self._held: dict[int, str] = defaultdict(str)
        self._finished: set[int] = set()

    def add(self, index: int, text: str, is_last: bool = True) -> None:
        self._held[index] += text
        if is_last:
            self._finished.add(index)
        while self.awaited in self._held:
            self._write(self._held.pop(self.awaited))
            if self.awaited in self._finished:
                self._finished.remove(self.awaited)
                self.awaited += 1

    def add_row(self, delta: Delta) -> None:
        if delta.completion:
            self.add(delta.index, as_row(delta.completion))

    def add_text(self, delta: Delta, ending: str) -> None:
        is_last = delta.completion is not None
        self.add(delta.index, delta.text + ending if is_last else delta.text, is_last)


class Truncations:
    """Counts the answers that were cut at their cap."""

    def __init__(self) -> None:
        self.total = 0
        self.structured = 0  # Those that had to fit a schema, and so are broken.
        self._running_structured: set[int] = set()

    def start(self, task: Task) -> None:
        if task.request.sampling.json_schema is not None or task.prompt.tool_choice.is_required:
            self._running_structured.add(task.request.index)

    def finish(self, index: int, finish_reason: str) -> None:
        if finish_reason == "length":
            self.total += 1
            self.structured += index in self._running_structured
        self._running_structured.discard(index)
