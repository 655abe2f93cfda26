"""A drafter's weights before training, and their shapes."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from specformer_jax.drafters.base import TrainedDrafter, TrainedSettings
from specformer_jax.drafters.registry import KINDS
from specformer_jax.drafters.training_batch import TrainingBatch
from specformer_jax.models.compute import Compute
from specformer_jax.models.config import ModelConfig
from specformer_jax.ops import Backend
from specformer_jax.ops.cpu import CpuBackend
from specformer_jax.ops.cpu.mixed import MixedCpuBackend


def trainable(
    settings: TrainedSettings,
    target: ModelConfig,
    dtype: DTypeLike = jnp.float32,
    like: Backend | None = None,
) -> TrainedDrafter:
    """The drafter with a gradient, which the fused kernels of the back end `like` lack."""
    backend = MixedCpuBackend() if isinstance(like, CpuBackend) and like.in_bfloat16 else Backend()
    drafter = KINDS[settings.kind](settings, target, Compute(backend, jnp.dtype(dtype)))
    drafter.check_settings()
    return drafter


def initial_params(
    drafter: TrainedDrafter, key: Array, frozen: PyTree[Array], batch: TrainingBatch
) -> PyTree[Array]:
    """Some kinds start from statistics of `batch`."""

    def touch_all(drafter: TrainedDrafter) -> None:
        drafter.score(drafter.encode(batch), batch, jnp.arange(len(batch.tokens)))

    _, made = drafter.apply({"frozen": frozen}, method=touch_all, rngs=key, mutable="params")
    return made["params"]


def param_shapes(settings: TrainedSettings, target: ModelConfig) -> PyTree[jax.ShapeDtypeStruct]:
    drafter = trainable(settings, target)

    def from_nothing() -> PyTree[Array]:
        ids, vector = jnp.zeros(1, jnp.int32), jnp.zeros(target.width)
        lm_head = jnp.zeros((target.width, drafter.vocabulary_size))
        frozen = {"embedding": vector[None], "norm": vector, "lm_head": lm_head}
        hidden_states = jnp.zeros((1, len(drafter.aux_layers), target.width))
        batch = TrainingBatch(ids, ids, ids > 0, hidden_states, ids[None], jnp.zeros((1, 1)))
        frozen |= {"tokens": jnp.arange(drafter.vocabulary_size), "columns": ids}
        return initial_params(drafter, jax.random.key(0), frozen, batch)

    return jax.eval_shape(from_nothing)
