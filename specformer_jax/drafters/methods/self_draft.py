"""The target's own 4-bit copy drafts, on the target's own cache."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import flax.linen as nn
from jax.sharding import PartitionSpec
from jaxtyping import Array, PyTree

from specformer_jax.drafters.base import Drafter, DrafterSettings, DraftStep, Observation, Text
from specformer_jax.drafters.four_bits import (
    BITS_PER_WEIGHT,
    FourBitCheckpoint,
    is_faster_in_four_bits,
)
from specformer_jax.drafters.memory import check_fits_beside, model_bytes
from specformer_jax.drafters.methods.draft_model import DEPTH, DraftModel, DraftModelState
from specformer_jax.models.loader import ModelSource, TargetModel
from specformer_jax.models.memory import BFLOAT16, weight_bytes
from specformer_jax.models.weight_loading import load_weights, loading_order
from specformer_jax.models.weights import weight_specs
from specformer_jax.sampling.sampler import Draft

SELF = "self"
# A smaller model loses too much by rounding, and spends too much of a pass outside its products.
MIN_BYTES = 2e9


class SelfDraft(DraftModel):
    """It needs no prefill and never lags. Verification overwrites the entries that it writes."""

    uses_target_caches: ClassVar[bool] = True

    @property
    def is_recurrent(self) -> bool:
        return False

    @nn.nowrap
    def partition_specs(self, variables: PyTree[Array]) -> PyTree[PartitionSpec]:
        """The target's, since it works on the same heads of the cache."""
        return {"params": weight_specs(self.target)}

    @nn.nowrap
    def new_state(self, slots: int, pages: int) -> PyTree:
        return ()

    def observe(self, state: PyTree, seen: Observation) -> PyTree:
        return state

    def begin(self, state: PyTree, text: Text, k: int) -> tuple[PyTree, PyTree]:
        caches, _ = state
        return state, self._first_carry(DraftModelState(caches, text.length - 1), text)

    def draft(self, state: PyTree, carry: PyTree, step: DraftStep) -> tuple[Draft, PyTree, PyTree]:
        caches, own = state
        before = DraftModelState(caches, step.text.length - 1 + step.number)
        draft, after, carry = super().draft(before, carry, step)
        return draft, (after.caches, own), carry


@dataclass(frozen=True)
class SelfDraftSource:
    settings: DrafterSettings = DrafterSettings(kind=SELF, depth=DEPTH)  # noqa: RUF009, it is frozen.

    @classmethod
    def open(cls, target: ModelSource) -> Self:
        # It borrows the embedding, and so has only one table of its own, as a tied model does.
        copy = replace(target.config, bits_per_weight=BITS_PER_WEIGHT, tied=True)
        check_fits_beside(target, f"The 4-bit copy of {target.name}", model_bytes(copy, target))
        return cls()

    def bind(self, model: TargetModel) -> tuple[Drafter, PyTree[Array]]:
        checkpoint = FourBitCheckpoint(model.checkpoint, model.compute.backend)
        own = [weight for weight in loading_order(model.config) if weight.path != "embedding"]
        params = load_weights(checkpoint, model.config, model.compute, model.mesh, only=own)
        params["embedding"] = model.params["embedding"]
        drafter = SelfDraft(self.settings, model.config, model.compute, model.config)
        return drafter, {"params": params}


def self_drafting_pays(model: ModelSource) -> bool:
    """Where it is measured to pay: a large dense model of 16 bits or more, on integer kernels."""
    config = model.config
    if (
        config.is_recurrent
        or config.has_experts
        or not is_faster_in_four_bits(config, model.compute.backend)
    ):
        return False
    return weight_bytes(config, 1, BFLOAT16) >= MIN_BYTES
