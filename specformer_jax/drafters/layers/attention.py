"""Attention with a gradient, over keys that are all in view."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from specformer_jax.ops.attention.xla import MASKED

Scores = Float[Array, "*batch kv_heads group time length"]


def attend(
    queries: Float[Array, "*batch time heads dim"],
    keys: Float[Array, "*batch length kv_heads dim"],
    values: Float[Array, "*batch length kv_heads dim"],
    mask: Bool[Array, "time length"] | None = None,
) -> Float[Array, "*batch time heads dim"]:
    scores = _scores(queries, keys)
    weights = jax.nn.softmax(scores if mask is None else jnp.where(mask, scores, MASKED))
    return _mix(weights.astype(values.dtype), values)


def attend_with_own(
    queries: Float[Array, "rows time heads dim"],
    keys: Float[Array, "length kv_heads dim"],
    values: Float[Array, "length kv_heads dim"],
    mask: Bool[Array, "rows #time length"],
    own_keys: Float[Array, "rows own kv_heads dim"],
    own_values: Float[Array, "rows own kv_heads dim"],
    own_mask: Bool[Array, "time own"] | bool = True,
) -> Float[Array, "rows time heads dim"]:
    """`attend`, where each row also sees keys and values that no other row does."""
    rows, time, heads, dim = queries.shape
    shared = _scores(queries.reshape(-1, heads, dim), keys)
    shared = jnp.where(mask, shared.reshape(*shared.shape[:2], rows, time, -1), MASKED)
    private = jnp.moveaxis(jnp.where(own_mask, _scores(queries, own_keys), MASKED), 0, 2)
    weights = jax.nn.softmax(jnp.concatenate([shared, private], axis=-1)).astype(values.dtype)
    shared, private = jnp.split(weights, [len(keys)], axis=-1)
    mixed = _mix(shared.reshape(*shared.shape[:2], rows * time, -1), values)
    return mixed.reshape(queries.shape) + _mix(jnp.moveaxis(private, 2, 0), own_values)


# These two transpose the small arrays, where `einsum` would transpose the scores.


def _scores(
    queries: Float[Array, "*batch time heads dim"], keys: Float[Array, "*batch length kv_heads dim"]
) -> Scores:
    *batch, time, _, dim = queries.shape
    length, kv_heads = keys.shape[-3:-1]
    grouped = queries.swapaxes(-2, -3).reshape(*batch, kv_heads, -1, dim) * dim**-0.5
    scores = jnp.matmul(grouped, jnp.moveaxis(keys, -3, -1), preferred_element_type=jnp.float32)
    return scores.reshape(*batch, kv_heads, -1, time, length)


def _mix(
    weights: Scores, values: Float[Array, "*batch length kv_heads dim"]
) -> Float[Array, "*batch time heads dim"]:
    *batch, kv_heads, _, time, length = weights.shape
    mixed = weights.reshape(*batch, kv_heads, -1, length) @ values.swapaxes(-2, -3)
    return mixed.reshape(*batch, -1, time, values.shape[-1]).swapaxes(-2, -3)
