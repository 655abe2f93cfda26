"""The optimiser and its schedule."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, PyTree

from specformer_jax.models.compute import Compute
from specformer_jax.training.config import TrainSettings

# Muon's updates are scaled to the size of AdamW's, so that one learning rate serves both.
ADAM_UPDATE_RMS = 0.2
MUON_MOMENTUM = 0.95
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5


def learning_rate(settings: TrainSettings, steps: int) -> optax.Schedule:
    warmup = int(settings.warmup * steps)
    return optax.warmup_cosine_decay_schedule(
        init_value=settings.learning_rate / (warmup + 1),
        peak_value=settings.learning_rate,
        warmup_steps=warmup,
        decay_steps=max(steps, 1),
        end_value=min(settings.final_learning_rate, settings.learning_rate),
    )


def make_optimizer(
    settings: TrainSettings, steps: int, compute: Compute
) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(b2=0.95, eps=settings.adam_epsilon)
    muon = optax.chain(
        optax.trace(MUON_MOMENTUM, nesterov=True),
        optax.stateless_with_tree_map(lambda update, _: orthogonalise(update, compute)),
    )
    matrices = optax.chain(
        muon if settings.optimizer == "muon" else adam,
        optax.add_decayed_weights(settings.weight_decay),
    )
    return optax.chain(
        optax.clip_by_global_norm(settings.max_gradient_norm),
        optax.partition({"kernel": matrices, "other": adam}, _label),
        optax.scale_by_learning_rate(learning_rate(settings, steps)),
    )


def orthogonalise(update: Float[Array, "in out"], compute: Compute) -> Float[Array, "in out"]:
    """Muon's Newton-Schulz steps, which bring every singular value near one.

    optax's own are float32 products, which on a CPU take a third of a bfloat16 training step.
    """
    if update.shape[0] > update.shape[1]:
        return orthogonalise(update.T, compute).T

    def product(a: Array, b: Array) -> Array:
        return compute.backend.linear(a.astype(compute.dtype), b, jnp.float32)

    def improve(_: int, x: Array) -> Array:
        linear, cubic, quintic = NEWTON_SCHULZ
        gram = product(x, x.T)
        return linear * x + product(cubic * gram + quintic * product(gram, gram), x)

    x = lax.fori_loop(0, NEWTON_SCHULZ_STEPS, improve, update / (jnp.linalg.norm(update) + 1e-8))
    return x * ADAM_UPDATE_RMS * update.shape[1] ** 0.5


def muon_flops(shapes: PyTree[jax.ShapeDtypeStruct]) -> int:
    """Of one update, whatever the batch. With small batches it outweighs the gradient."""
    leaves = zip(jax.tree.leaves(shapes), jax.tree.leaves(_label(shapes)), strict=True)
    sides = (sorted(x.shape) for x, label in leaves if label == "kernel")
    return NEWTON_SCHULZ_STEPS * sum(4 * n * n * m + 2 * n**3 for n, m in sides)


def _label(params: PyTree[Array]) -> PyTree[str]:
    return jax.tree.map_with_path(
        lambda path, _: "kernel" if path[-1].key == "kernel" else "other", params
    )
