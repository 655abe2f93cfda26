"""Engines and heads for tests of decoding."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from specformer_jax import Engine
from specformer_jax.data.tokenizer import Tokenizer
from specformer_jax.drafters.formats.head import Head
from specformer_jax.drafters.registry import KINDS, parse_head_settings
from specformer_jax.engine.speculation_policy import DepthChooser
from specformer_jax.ops.cpu import CpuBackend

DRAFTERS = ["lookup", *KINDS]


def ragged_prompts(lengths=(1, 2, 35, 36, 37, 9, 73, 20), seed=0):
    """Token ids for a tiny model. The default lengths lie around the end of a prompt chunk."""
    rng = np.random.default_rng(seed)
    return [rng.integers(32, 127, length).tolist() for length in lengths]


def tokens_of(completions):
    return [completion.token_ids for completion in completions]


def copied_token(text):
    """What followed the longest, then the latest, earlier match of the text's last 8 tokens."""
    for size in range(8, 0, -1):
        for end in range(len(text) - 1, size - 1, -1):
            if text[end - size : end] == text[-size:]:
                return text[end]
    return text[-1]


def lively_head(kind, model, **settings):
    """A random head whose drafts depend on its inputs, which tiny weights would drown."""
    head = Head.random(parse_head_settings({"kind": kind, **settings}, "The test"), model)

    def enliven(path, x):
        if path[-1].key == "kernel":
            return (x.astype(np.float32) / 0.02 / len(x) ** 0.5).astype(jnp.bfloat16)
        return x.astype(np.float32) * 10 + (path[-1].key == "scale")

    return replace(head, params=jax.tree.map_with_path(enliven, head.params))


def unrounded_heads():
    """Heads bound in this context skip the CPU's 8-bit products, so drafts can be compared."""
    return mock.patch.object(CpuBackend, "pack_int8", CpuBackend.pack)


def make_engine(model, drafter, k, batch_size, max_length=160):
    """With its programs compiled. `drafter` is "none" or one of `DRAFTERS`."""
    head = lively_head(drafter, model) if drafter in KINDS else drafter
    depths = k if isinstance(k, tuple) else (k,)
    engine = Engine(model, Tokenizer.load(model.folder), head, max(depths), batch_size, max_length)
    if len(depths) > 1:
        engine.scheduler.chooser = ScriptedDepths(depths)
    engine.scheduler.reserve(batch_size, max_length or 1)
    return engine


class ScriptedDepths(DepthChooser):
    """Lets one engine run at any of its depths."""

    def follow(self, *depths):
        self._script = itertools.cycle(depths)

    def choose(self, width, steps):
        return next(self._script), min(steps, 3)


@contextlib.contextmanager
def watch_compiler():
    """Yields a list that gains an entry whenever JAX traces, lowers or compiles."""
    events = []

    def listen(event, seconds, **details):
        if event.startswith("/jax/core/compile/"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
