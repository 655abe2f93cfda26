"""Prompts in, answers out."""

import hashlib
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from specformer_jax.data.prompt import Prompt
from specformer_jax.data.records import parse_record
from specformer_jax.data.tokenizer import Tokenizer
from specformer_jax.drafters.formats.head import Head
from specformer_jax.engine import loading
from specformer_jax.engine.cache_size import Sizer
from specformer_jax.engine.programs import Programs
from specformer_jax.engine.scheduler import Scheduler
from specformer_jax.engine.sequence import Completion, Delta, Job, Request
from specformer_jax.engine.speculation_policy import DepthChooser
from specformer_jax.engine.stats import Stats
from specformer_jax.engine.step import Decoder, Weights
from specformer_jax.errors import SpecformerError
from specformer_jax.files.cache import cache_dir
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.mesh import MeshShape
from specformer_jax.models.pin import Revision
from specformer_jax.ops.machine import machine_key, remember_compilations, thread_count
from specformer_jax.sampling.params import Sampling

# A text, a list of chat messages, a list of token ids, or a record as in an input file.
PromptLike = str | Sequence[Any] | Mapping[str, Any] | Prompt

_GREEDY = Sampling()


class Engine:
    """A target model and a drafter. It writes what the target model alone would write, faster.

    `load`, `generate`, `stream` and `stats` are public. One call at a time may use an engine.
    """

    def __init__(
        self,
        model: TargetModel,
        tokenizer: Tokenizer,
        head: loading.Draft,
        k: loading.Depth = "auto",
        batch_size: int | None = None,
        max_length: int | None = None,
    ) -> None:
        _check_limits(model, batch_size, max_length)
        depths = loading.depths_for(head, k)
        remember_compilations()
        self.model, self.tokenizer = model, tokenizer
        self.head: loading.Draft = head if max(depths) else "none"
        drafter, variables = loading.bind(self.head, model)
        decoder = Decoder(model.module, drafter)
        self.scheduler = Scheduler(
            Programs(decoder, model.mesh),
            Weights(model.params, variables),
            Sizer(model, decoder, max(depths), batch_size, max_length),
            DepthChooser(depths, self._cost_record() if len(depths) > 1 else None),
        )

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        head: str | os.PathLike[str] | None = None,
        *,
        k: loading.Depth = "auto",
        batch_size: int | None = None,
        max_length: int | None = None,
        dtype: str | None = None,
        mesh: MeshShape | None = None,
        template_options: Mapping[str, object] | None = None,
        revision: Revision = None,
    ) -> "Engine":
        """Loads a model from the hub or a folder.

        Args:
            model: By default the head's target model, else SmolLM2-135M-Instruct.
            head: A folder, a `gs://` folder, a hub name, "lookup" or "none". By default the
                shipped head where it fits the model, else "lookup".
            k: Draft tokens a step. 0 is plain decoding, and "auto" chooses as it goes.
            batch_size: The most rows that run at once.
            max_length: The most tokens of a prompt and its answer together.
            dtype: "float32" (the default on a CPU) or "bfloat16".
            mesh: The device layout, such as "data=2,model=4". By default one device.
            template_options: Chat template variables, on top of those stored with the head.
            revision: The model's branch, tag or commit on the hub. By default its main branch.
        """
        draft = None if head is None else loading.open_head(head)
        if model is None:
            model = draft.base_model if isinstance(draft, Head) else loading.DEFAULT_MODEL
        base = TargetModel.open(os.fspath(model), dtype, mesh, revision=revision)
        if draft is None:
            draft = "none" if k == 0 else loading.default_head(base)
        stored = draft.template_options if isinstance(draft, Head) else {}
        tokenizer = Tokenizer.load(base.folder, {**stored, **(template_options or {})})
        return cls(base, tokenizer, draft, k, batch_size, max_length)

    @property
    def stats(self) -> Stats:
        """The counts and times of the latest call."""
        return self.scheduler.stats

    def generate(
        self, prompts: Iterable[PromptLike], sampling: Sampling = _GREEDY, *, raw: bool = False
    ) -> list[Completion]:
        """One answer for each prompt, in order. `raw` leaves the chat template out."""
        return list(self.complete(list(self.requests(prompts, sampling, raw))))

    def stream(
        self, prompts: Iterable[PromptLike], sampling: Sampling = _GREEDY, *, raw: bool = False
    ) -> Iterator[Delta]:
        """Text as it is written, for all running rows. It reads `prompts` only as needed."""
        return self.run(self.requests(prompts, sampling, raw))

    def requests(
        self, prompts: Iterable[PromptLike], sampling: Sampling, raw: bool = False
    ) -> Iterator[Request]:
        for index, prompt in enumerate(
            [prompts] if isinstance(prompts, str | Mapping) else prompts
        ):
            yield self.request(prompt, sampling, raw, index)

    def request(self, given: PromptLike, sampling: Sampling, raw: bool, index: int) -> Request:
        prompt = given if isinstance(given, Prompt) else parse_record(given, f"Prompt {index}")
        ids, longest = self.tokenizer.encode_prompt(prompt, raw), self.scheduler.sizer.longest
        if len(ids) >= longest:
            cure = ", or raise --max-length" if longest < self.model.config.context else ""
            raise SpecformerError(
                f"{prompt.origin}: the prompt has {len(ids)} tokens, which leaves no room for an "
                f"answer within {longest}. Shorten it{cure}."
            )
        if max(ids) >= self.model.config.vocab_size:
            raise SpecformerError(
                f"{prompt.origin}: token {max(ids)} is beyond the model's vocabulary of "
                f"{self.model.config.vocab_size}. Encode the prompt with this model's tokenizer."
            )
        own = replace(
            sampling,
            seed=sampling.seed + index if prompt.seed is None else prompt.seed,
            max_new_tokens=min(
                prompt.max_new_tokens or sampling.max_new_tokens, longest - len(ids)
            ),
        )
        return Request(index, index if prompt.id is None else prompt.id, ids, own)

    def submit(self, request: Request) -> Job:
        job = Job(request, self.tokenizer, self.model.config.end_tokens)
        self.scheduler.submit(job)
        return job

    def run(self, requests: Iterable[Request]) -> Iterator[Delta]:
        scheduler, pending = self.scheduler, iter(requests)
        if scheduler.busy:
            raise SpecformerError(
                "The engine is in another call. Finish or close that stream first."
            )
        # Counted here, since a stream left at its last delta may be closed during a later call.
        scheduler.stats, unfinished = Stats(), 0
        try:
            while True:
                room = 2 * scheduler.sizer.most_rows - len(scheduler.queue)
                for request in itertools.islice(pending, room):
                    unfinished += 1
                    self.submit(request)
                if not (unfinished and scheduler.busy):
                    return
                jobs, began = scheduler.tick(), time.perf_counter()
                unfinished -= sum(job.finish_reason is not None for job in jobs)
                deltas = (job.delta() for job in sorted(jobs, key=lambda job: job.request.index))
                yield from (delta for delta in deltas if delta.text or delta.completion)
                scheduler.stats.decode_seconds += time.perf_counter() - began
        finally:
            if unfinished:
                scheduler.cancel_all()
            scheduler.chooser.save()

    def complete(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Each answer as soon as it and all before it are done. Indices must differ."""
        requests, order = itertools.tee(requests)
        finished: dict[int, Completion] = {}
        awaited = next(order, None)
        for delta in self.run(requests):
            if delta.completion:
                finished[delta.index] = delta.completion
            while awaited and awaited.index in finished:
                yield finished.pop(awaited.index)
                awaited = next(order, None)

    def _cost_record(self) -> Path:
        head = self.head.settings if isinstance(self.head, Head) else self.head
        machine = machine_key(), thread_count(), self.model.describe_devices()
        setup = repr((machine, self.model.config, head))
        return cache_dir("step-costs") / f"{hashlib.sha256(setup.encode()).hexdigest()[:24]}.json"


def _check_limits(model: TargetModel, batch_size: int | None, max_length: int | None) -> None:
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise SpecformerError(f"The batch size is {batch_size!r}. Give a whole number from 1.")
    context = model.config.context
    if max_length is not None and (type(max_length) is not int or not 2 <= max_length <= context):
        raise SpecformerError(
            f"The max length is {max_length!r}. Give a whole number from 2 to {context}, "
            "which is this model's context."
        )
