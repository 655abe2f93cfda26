"""Prompts in, answers out."""

import itertools
import json
import logging
import os
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from specformer_jax.datasets.in_memory import each_prompt
from specformer_jax.datasets.records import parse_record
from specformer_jax.datasets.unused_fields import UnusedFields
from specformer_jax.drafters import resolve
from specformer_jax.drafters.formats.head import Head
from specformer_jax.drafters.methods.lookup import LOOKUP
from specformer_jax.engine.config import DraftLength, EngineConfig, check_limits
from specformer_jax.engine.core import EngineCore
from specformer_jax.engine.fork import refuse_forked_child
from specformer_jax.engine.sequence import Completion, Delta
from specformer_jax.engine.stats import Stats
from specformer_jax.errors import SpecformerError, setting
from specformer_jax.models.loader import ModelSource, TargetModel
from specformer_jax.models.mesh import MeshShape
from specformer_jax.models.pin import Revision
from specformer_jax.protocol.builder import RequestBuilder
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.prompt import Prompt
from specformer_jax.tokenizer.tokenizer import PromptTooLongError, Tokenizer

log = logging.getLogger(__name__)

# A text, a list of chat messages, a list of token ids, or a record as in an input file.
PromptLike = str | Sequence[Any] | Mapping[str, Any] | Prompt

_GREEDY = Sampling()


class Engine:
    """A target model and a drafter. It writes what the target model alone would write, faster.

    `load`, `generate`, `stream` and `stats` are public. One call at a time may use an engine.
    """

    def __init__(self, model: TargetModel, tokenizer: Tokenizer, config: EngineConfig) -> None:
        self.core = EngineCore(model, tokenizer, config)
        self.model, self.tokenizer, self.config = self.core.model, tokenizer, self.core.config
        # The limits in force: the user's, or else what the pool holds.
        self.batch_size, self.max_length = (
            self.core.scheduler.job_batch_size,
            self.core.pool.max_length,
        )

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        head: str | os.PathLike[str] | None = None,
        *,
        k: DraftLength = "auto",
        batch_size: int | None = None,
        max_length: int | None = None,
        dtype: str | None = None,
        mesh: MeshShape | None = None,
        template_options: Mapping[str, object] | None = None,
        revision: Revision = None,
        draft_budget: float | None = None,
        draft_model: str | os.PathLike[str] | None = None,
        kv_cache_gb: float | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        quantization: str | None = None,
    ) -> "Engine":
        """Loads a model from the hub, a folder or a GGUF file.

        Args:
            model: By default the head's target model, else SmolLM2-135M-Instruct.
            head: A folder, a `gs://` folder, a hub name, "shipped", "lookup" or "none". By
                default the best drafter known for the model.
            k: Draft tokens a step. 0 is plain decoding, and "auto" chooses as it goes.
            draft_budget: Drafts to verify for each running sequence, on average. The batch's
                likeliest get them, and `k` is then the longest chain.
            draft_model: A smaller model with the same tokenizer, to draft in place of a head.
                "self" is the model's own 4-bit copy.
            batch_size: The most sequences that run at once.
            max_length: The most tokens of a prompt and its answer together.
            kv_cache_gb: The size of the KV cache on each device. By default an accelerator's free
                memory, or on a CPU up to a quarter of it.
            dtype: "float32" (the default on a CPU) or "bfloat16".
            mesh: The device layout, such as "data=2,model=4". By default one device.
            template_options: Chat template variables. A drafter never sets any.
            revision: The model's branch, tag or commit on the hub. By default its main branch.
            tokenizer: A hub name or folder, whose tokenizer and template replace the model's.
            quantization: "q8_0" or "q4_0" rounds the model's matrices as they load.
        """
        refuse_forked_child()
        check_limits(k, draft_budget, batch_size, kv_cache_gb)
        named = resolve.NamedDrafter.open(head, draft_model)
        if head is not None:
            EngineConfig(named.head, k, draft_budget)  # Refuses a `k` that it cannot give.
        name = named.default_model if model is None else os.fspath(model)
        target = ModelSource.open(
            name,
            dtype,
            mesh,
            revision=revision,
            check=named.check_family,
            tokenizer=None if tokenizer is None else os.fspath(tokenizer),
            quantization=quantization,
        )
        loaded = Tokenizer.load(target.folder, template_options)
        drafter, fallback = named.head, None
        if isinstance(drafter, Head):
            _report_other_template_options(drafter, loaded)
        if head is None and draft_model is None and k != 0 and draft_budget != 0:
            drafter, fallback = resolve.default_drafter(target, loaded, k), LOOKUP
        elif k != 0 or draft_model is not None:
            drafter = named.for_model(target, loaded)
        config = EngineConfig(
            drafter, k, draft_budget, batch_size, max_length, fallback, kv_cache_gb=kv_cache_gb
        )
        config.check_length(target.config.context)
        return cls(target.load(), loaded, config)

    def generate(
        self, prompts: Iterable[PromptLike], sampling: Sampling = _GREEDY, *, raw: bool = False
    ) -> list[Completion]:
        """One answer for each prompt, in order. `raw` leaves the chat template out."""
        return list(self.complete(list(self.requests(prompts, sampling, raw))))

    def stream(
        self, prompts: Iterable[PromptLike], sampling: Sampling = _GREEDY, *, raw: bool = False
    ) -> Iterator[Delta]:
        """Text as it is written, for all running sequences. It reads `prompts` only as needed."""
        return self.run(self.requests(prompts, sampling, raw), is_streamed=True)

    def requests(
        self, prompts: Iterable[PromptLike], sampling: Sampling, raw: bool = False
    ) -> Iterator[Request]:
        refuse_forked_child()
        unused = UnusedFields(self.tokenizer, raw)
        for index, given in enumerate(each_prompt(prompts)):
            prompt = parse_record(given, f"Prompt {index}")
            yield self.request(prompt, sampling, raw, index)
            unused.note(prompt)
        unused.report()

    def request(self, given: PromptLike, sampling: Sampling, raw: bool, index: int) -> Request:
        prompt = parse_record(given, f"Prompt {index}")
        try:
            return self.builder.build(replace(prompt, raw=True) if raw else prompt, sampling, index)
        except PromptTooLongError as error:
            raise SpecformerError(f"{error} {self.length_advice}") from None

    @property
    def length_advice(self) -> str:
        """For a prompt that is too long: what sets the limit, and how to raise it."""
        if self.max_length == self.model.config.context:
            return "That is the model's context. Shorten the prompt."
        if self.config.max_length:
            return f"Shorten the prompt, or raise {setting('max_length')}."
        return f"The KV cache holds no more. Shorten the prompt, or raise {setting('kv_cache_gb')}."

    @property
    def stats(self) -> Stats:
        """Of the latest call."""
        return self.core.stats

    @property
    def builder(self) -> RequestBuilder:
        config = self.model.config
        return RequestBuilder(self.tokenizer, config, self.max_length, lambda: self.core.grammars)

    def run(self, requests: Iterable[Request], is_streamed: bool = False) -> Iterator[Delta]:
        refuse_forked_child()
        if self.core.busy:
            raise SpecformerError(
                "The engine is in another call. Finish or close that stream first."
            )
        self.core.reset_stats()
        # Counted here, since a stream left at its last delta may be closed during a later call.
        pending, unfinished = iter(requests), 0
        try:
            while True:
                room = max(2 * self.batch_size - len(self.core.scheduler.waiting), 0)
                for request in itertools.islice(pending, room):
                    unfinished += 1
                    self.core.add_request(request, is_streamed)
                if not (unfinished and self.core.busy):
                    return
                gained, began = self.core.step(), time.perf_counter()
                unfinished -= sum(sequence.finish_reason is not None for sequence in gained)
                deltas = sorted((sequence.delta() for sequence in gained), key=lambda d: d.index)
                yield from (delta for delta in deltas if delta.text or delta.completion)
                self.stats.decode_seconds += time.perf_counter() - began
        finally:
            if unfinished:
                self.core.abort_all()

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


def _report_other_template_options(head: Head, tokenizer: Tokenizer) -> None:
    flags = [
        "--template-option " + shlex.quote(f"{name}={json.dumps(value)}")
        for name, value in head.template_options.items()
        if tokenizer.template_options.get(name) != value
    ]
    if flags:
        log.warning(
            "The head was trained under other template options, and drafts best with %s "
            "(in Python, template_options).",
            " ".join(flags),
        )
