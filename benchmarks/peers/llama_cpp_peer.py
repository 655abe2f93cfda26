"""Greedy decoding through llama.cpp's C interface.

It is charged only for its time in `llama_decode`: never for picking tokens, for finding n-grams
or for anything else that happens in Python.
"""

import functools
import logging
import time
from collections.abc import Collection, Sequence
from pathlib import Path

import llama_cpp as c
import numpy as np
from jaxtyping import Float

from benchmarks.common import untimed_answers
from specformer_jax.bench.runs import Run
from specformer_jax.engine.stats import Stats
from specformer_jax.platform.machine import thread_count
from specformer_jax.protocol.request import Request

logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)

# llama.cpp sizes each row's cache in these steps.
CACHE_STEP = 256
# Longest first. After a match of one token, drafts are too often wrong to pay for their pass.
NGRAM_SIZES = (6, 4, 3, 2)
# A draft model stops after a token that it gives less than this probability.
CONFIDENCE = 0.5


@functools.cache
def _load(path: Path) -> c.llama_model_p:
    c.llama_backend_init()
    model = c.llama_model_load_from_file(bytes(path), c.llama_model_default_params())
    if not model:
        raise SystemExit(f"llama.cpp cannot load {path}. Delete it, and it will be made again.")
    return model


class Context:
    """A KV cache for `rows` texts, which keeps whatever a text shares with the one before."""

    def __init__(self, path: Path, rows: int, length: int, flash_attention: bool) -> None:
        settings, length = c.llama_context_default_params(), length + -length % CACHE_STEP
        settings.n_seq_max, settings.n_ctx = rows, rows * length
        settings.n_batch = max(length, rows)
        settings.n_threads = settings.n_threads_batch = thread_count()
        settings.flash_attn_type = int(flash_attention)
        self._context = c.llama_init_from_model(_load(path), settings)
        self._batch = c.llama_batch_init(settings.n_batch, 0, 1)
        self._columns = c.llama_vocab_n_tokens(c.llama_model_get_vocab(_load(path)))
        self._cached: list[list[int]] = [[] for _ in range(rows)]
        self._seconds = 0.0

    def __del__(self) -> None:
        c.llama_batch_free(self._batch)
        c.llama_free(self._context)

    def forget(self) -> None:
        self._cached = [[] for _ in self._cached]

    def take_seconds(self) -> float:
        """The time in `llama_decode` since this was last asked."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def logits(self, texts: dict[int, list[int]], last: int = 1) -> Float[np.ndarray, "all ids"]:
        """One pass. It gives the logits at the `last` positions of each row's text."""
        batch, memory = self._batch, c.llama_get_memory(self._context)
        batch.n_tokens = 0
        for row, text in texts.items():
            kept = min(len(self._cached[row]), len(text) - last)
            while self._cached[row][:kept] != text[:kept]:
                kept -= 1
            c.llama_memory_seq_rm(memory, row, kept, -1)
            self._cached[row] = list(text)
            for position in range(kept, len(text)):
                i, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                batch.token[i], batch.pos[i] = text[position], position
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
                batch.logits[i] = position >= len(text) - last
        began = time.perf_counter()
        if status := c.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        c.llama_synchronize(self._context)
        self._seconds += time.perf_counter() - began
        shape = (len(texts) * last, self._columns)
        return np.ctypeslib.as_array(c.llama_get_logits(self._context), shape)

    def last_logits(self, text: list[int], count: int) -> Float[np.ndarray, "count ids"]:
        return self.logits({0: text}, count)


def decode_full_batch(context: Context, requests: Sequence[Request]) -> Run:
    """Every row runs to the cap, whatever end tokens it writes."""
    texts = {row: list(request.prompt) for row, request in enumerate(requests)}
    for row, text in texts.items():
        text.append(int(context.logits({row: text}).argmax()))
    stats = Stats(prompt_seconds=context.take_seconds())
    for _ in range(requests[0].sampling.max_new_tokens - 1):
        for row, token in enumerate(context.logits(texts).argmax(axis=1).tolist()):
            texts[row].append(token)
        stats.tokens = stats.steps = stats.steps + len(texts)
    stats.decode_seconds = context.take_seconds()
    return untimed_answers(stats, [texts[i][len(r.prompt) :] for i, r in enumerate(requests)])


def decode_one(
    context: Context,
    requests: Sequence[Request],
    end_tokens: Collection[int],
    k: int = 0,
    drafter: Context | None = None,
    keeps_prefixes: bool = False,
) -> Run:
    """With up to `k` drafts a step, from the model `drafter` or else from n-grams."""
    (request,) = requests
    contexts, text = [context, drafter] if drafter else [context], list(request.prompt)
    for each in () if keeps_prefixes else contexts:
        each.forget()
    first, *_ = (int(each.logits({0: text}).argmax()) for each in contexts)
    stats = Stats(prompt_tokens=len(text), prompt_seconds=sum(map(Context.take_seconds, contexts)))
    text.append(first)
    while len(text) < request.limit and text[-1] not in end_tokens:
        room = min(k, request.limit - len(text) - 1)
        drafts = _model_drafts(drafter, text, room) if drafter else _ngram_drafts(text, room)
        picks = context.logits({0: text + drafts}, len(drafts) + 1).argmax(axis=1).tolist()
        stats.steps += 1
        for pick, draft in zip(picks, [*drafts, None], strict=True):
            text.append(pick)
            stats.tokens += 1
            if pick != draft or pick in end_tokens:
                break
    stats.decode_seconds = sum(map(Context.take_seconds, contexts))
    return untimed_answers(stats, [text[len(request.prompt) :]])


def _ngram_drafts(text: list[int], k: int) -> list[int]:
    """What followed the longest, and then the latest, earlier copy of the text's end."""
    letters = "".join(map(chr, text)) if k else ""
    for size in NGRAM_SIZES:
        if k and (start := letters.rfind(letters[-size:], 0, -1)) >= 0:
            return (text[start + size :] * k)[:k]
    return []


def _model_drafts(drafter: Context, text: list[int], k: int) -> list[int]:
    drafts: list[int] = []
    while len(drafts) < k:
        logits = drafter.logits({0: text + drafts})[0]
        drafts.append(int(logits.argmax()))
        if 1 / np.exp(logits - logits.max()).sum() < CONFIDENCE:
            break
    return drafts


def describe_build() -> str:
    """With the instruction sets that it was compiled for. A generic build is no fair peer."""
    return f"llama-cpp-python {c.__version__}: {c.llama_print_system_info().decode().strip()}"
