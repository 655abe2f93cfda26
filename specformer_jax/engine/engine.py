"""Prompts in, answers out."""

import contextlib
import gc
import itertools
import json
import logging
import os
import shlex
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from specformer_jax.datasets.records import parse_record
from specformer_jax.datasets.unused_fields import UnusedFields
from specformer_jax.drafters import resolve
from specformer_jax.drafters.formats.head import Head
from specformer_jax.drafters.methods.lookup import LOOKUP
from specformer_jax.engine.arguments import PromptLike, Samplings, each_request
from specformer_jax.engine.config import DraftLength, EngineConfig, check_limits
from specformer_jax.engine.core import EngineCore
from specformer_jax.engine.fork import refuse_forked_child
from specformer_jax.engine.sequence import Completion, Delta
from specformer_jax.engine.shared_batch import SharedBatch
from specformer_jax.engine.stats import Stats
from specformer_jax.errors import SpecformerError, names_flags, setting
from specformer_jax.models.checkpoint import LM_HEAD
from specformer_jax.models.differentiable import token_logprobs
from specformer_jax.models.loader import ModelSource, TargetModel
from specformer_jax.models.mesh import MeshShape
from specformer_jax.models.pin import Revision
from specformer_jax.models.weight_update import has_twin_tables, read_weights, with_weights
from specformer_jax.platform.machine import return_freed_memory
from specformer_jax.protocol.builder import RequestBuilder
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.prompt import Prompt
from specformer_jax.tokenizer.tokenizer import PromptTooLongError, Tokenizer

log = logging.getLogger(__name__)

_GREEDY = Sampling()


class Engine:
    """A target model and a drafter. It writes what the target model alone would write, faster.

    `load`, `generate`, `stream`, `stats`, `close` and the three methods for weights are public.
    Any threads may call them, and then share the batch.
    """

    _any_was_made = False

    def __init__(self, model: TargetModel, tokenizer: Tokenizer, config: EngineConfig) -> None:
        Engine._any_was_made = True
        core = EngineCore(model, tokenizer, config)
        self._batch, self._last_stats = SharedBatch(core), core.stats
        self.tokenizer, self.config = tokenizer, core.config
        # The limits in force: the user's, or else what the pool holds.
        self.batch_size, self.max_length = core.scheduler.job_batch_size, core.pool.max_length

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
        max_num_batched_tokens: int | None = None,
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
            max_num_batched_tokens: The most prompt tokens in one pass of the model.
        """
        refuse_forked_child()
        check_limits(k, draft_budget, batch_size, kv_cache_gb, max_num_batched_tokens)
        if Engine._any_was_made:
            gc.collect()  # An engine that was dropped without `close` holds its memory until then.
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
            drafter,
            k,
            draft_budget,
            batch_size,
            max_length,
            fallback,
            kv_cache_gb=kv_cache_gb,
            max_num_batched_tokens=max_num_batched_tokens,
        )
        config.check_length(target.config.context)
        return cls(target.load(), loaded, config)

    def generate(
        self,
        prompts: Iterable[PromptLike],
        sampling: Samplings = _GREEDY,
        *,
        raw: bool = False,
        progress: bool = True,
    ) -> list[Completion]:
        """`n` answers in a row for each prompt, in order.

        Args:
            sampling: One for all prompts, or a list with one for each.
            raw: Leaves the chat template out.
            progress: Shows a bar, on a terminal or in a notebook.
        """
        from tqdm.auto import tqdm  # In a notebook, importing it loads the widgets.

        requests, answers = list(self.requests(prompts, sampling, raw)), {}
        hidden = None if progress else True
        with (
            tqdm(total=len(requests), unit="answer", leave=False, disable=hidden) as bar,
            contextlib.closing(self.run(requests)) as deltas,
        ):
            for delta in deltas:
                if delta.completion:
                    answers[delta.index] = delta.completion
                    bar.update()
        return [answers[request.index] for request in requests]

    def stream(
        self, prompts: Iterable[PromptLike], sampling: Samplings = _GREEDY, *, raw: bool = False
    ) -> Iterator[Delta]:
        """Text as it is written, for all running sequences. It reads `prompts` only as needed."""
        return self.run(self.requests(prompts, sampling, raw), is_streamed=True)

    def update_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Copies in some or all of the model's tensors, by their names in its checkpoint.

        Answers that have begun are finished first. If it raises, no weight has changed.
        """
        refuse_forked_child()
        with self._batch.drained():
            core = self.core
            core.release()  # The cache is stale, and the new weights need its room.
            model = with_weights(core.model, weights)
            if core.replace_weights(model):
                return
            log.warning("The new weights need another layout, so the programs are compiled again.")
            config = replace(self.config, max_length=self.max_length)
            self._batch.core = EngineCore(model, self.tokenizer, config)

    def read_weights(self) -> dict[str, np.ndarray]:
        """A copy of each of the model's tensors, by the names that `update_weights` takes."""
        return read_weights(self.model)

    def differentiable_logprobs(
        self, weights: Mapping[str, ArrayLike], tokens: ArrayLike, temperature: float = 1.0
    ) -> Float[Array, "rows time-1"]:
        """Of each token after a row's first, under `weights`. For `jax.jit` and `jax.grad`.

        Args:
            weights: All that `read_weights` gives. The engine's own play no part.
            tokens: Ids as [rows, time], padded on the right with any token.
        """
        config, dtype = self.model.config, self.model.compute.precision
        if LM_HEAD not in weights and has_twin_tables(self.model):
            config = replace(config, tied=True)
        return token_logprobs(config, dtype, weights, jnp.asarray(tokens), temperature)

    def close(self) -> None:
        """Frees the weights and the cache. Calls that are running raise an error."""
        refuse_forked_child()
        self._last_stats = self.stats
        self._batch.close()
        gc.collect()  # The core's parts refer to one another.
        return_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def stats(self) -> Stats:
        """Of the latest call, and of those that ran beside it."""
        return self._last_stats if self._batch.is_closed else self.core.stats

    # For the package's own use.

    @property
    def core(self) -> EngineCore:
        return self._batch.core

    @property
    def model(self) -> TargetModel:
        return self.core.model

    def requests(
        self, prompts: Iterable[PromptLike], sampling: Samplings, raw: bool = False
    ) -> Iterator[Request]:
        refuse_forked_child()

        def build(prompt: Prompt, own: Sampling, index: int) -> Request:
            return self.request(prompt, own, raw, index)

        return each_request(prompts, sampling, build, UnusedFields(self.tokenizer, raw))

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
    def builder(self) -> RequestBuilder:
        config = self.model.config
        return RequestBuilder(self.tokenizer, config, self.max_length, lambda: self.core.grammars)

    def run(
        self, requests: Iterable[Request], is_streamed: bool = False
    ) -> Generator[Delta, None, None]:
        refuse_forked_child()
        return self._batch.run(requests, is_streamed)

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
    own = tokenizer.template_options
    other = {name: value for name, value in head.template_options.items() if own.get(name) != value}
    if other:
        pairs = (shlex.quote(f"{name}={json.dumps(value)}") for name, value in other.items())
        flags = " ".join(f"--template-option {pair}" for pair in pairs)
        log.warning(
            "The head was trained under other template options, and drafts best with %s.",
            flags if names_flags() else f"template_options={other}",
        )
