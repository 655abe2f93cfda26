"""Keeps the hidden states that distillation computes, so that training need not compute them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from specformer_jax.drafters.base import Drafter, Observation
from specformer_jax.drafters.methods.lookup import LOOKUP, Lookup
from specformer_jax.models.loader import TargetModel

# In bfloat16. The model never reads a sequence's last token, whose states are zero.
HiddenStates = Float[np.ndarray, "time layers width"]


class Recorder(Lookup):
    """Its state is all that it has observed, as bits: XLA would widen bfloat16 at each write."""

    layers: tuple[int, ...] = ()

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.layers

    def new_state(self, slots: int, pages: int) -> PyTree:
        return self.new_token_cache(pages, (len(self.layers), self.target.width), jnp.uint16)

    def observe(self, state: PyTree, seen: Observation) -> PyTree:
        bits = lax.bitcast_convert_type(seen.hidden_states.astype(jnp.bfloat16), jnp.uint16)
        return state.write(bits, seen.metadata)


@dataclass(frozen=True)
class Recording:
    """A drafter for distillation. `store` is given each finished sequence."""

    layers: tuple[int, ...]
    store: Callable[[Sequence[int], HiddenStates], None]

    settings = LOOKUP.settings

    def bind(self, model: TargetModel) -> tuple[Drafter, PyTree[Array]]:
        return Recorder(self.settings, model.config, model.compute, self.layers), {}


def hidden_states_in(recorded: np.ndarray, length: int) -> HiddenStates:
    return np.pad(recorded[: length - 1], [(0, 1), (0, 0), (0, 0)]).view(jnp.bfloat16)
