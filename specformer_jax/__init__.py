"""Lossless speculative decoding in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING

from specformer_jax.errors import SpecformerError

if TYPE_CHECKING:
    from specformer_jax.engine.engine import Engine
    from specformer_jax.engine.sequence import Completion, Delta
    from specformer_jax.sampling.params import Sampling

__all__ = ["Completion", "Delta", "Engine", "Sampling", "SpecformerError"]

# Imported on first use, so that `--help` and the prompt readers do not wait for JAX.
_MODULES = {
    "Completion": "engine.sequence",
    "Delta": "engine.sequence",
    "Engine": "engine.engine",
    "Sampling": "sampling.params",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
