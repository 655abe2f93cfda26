"""A mixture of experts in plain JAX: routing, sorting by expert, and a grouped product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax, nn
from jaxtyping import Array, Float, Int

from specformer_jax.ops.attention.xla import EXACT
from specformer_jax.ops.quantized_matrix import QuantizedMatrix

# The rows of one product in the loop over experts.
MIN_TILE, MAX_TILE = 8, 512


class Router(NamedTuple):
    """It picks a token's likeliest experts, by a softmax over all."""

    matrix: Float[Array, "experts width"]
    per_token: int
    # Whether the weights of those picked add up to one.
    renormalises: bool
    # Each expert's weight is then multiplied by its scale.
    scales: Float[Array, " experts"] | None = None

    def __call__(
        self, x: Float[Array, "tokens width"]
    ) -> tuple[Float[Array, "tokens per_token"], Int[Array, "tokens per_token"]]:
        """Weights and experts, the likeliest first. In float32: a near-tie swaps an expert."""
        logits = jnp.dot(x.astype(jnp.float32), self.matrix.T, precision=EXACT)
        chosen = lax.top_k(logits, self.per_token)[1]
        weights = jnp.take_along_axis(nn.softmax(logits), chosen, axis=1)
        if self.renormalises:
            weights /= weights.sum(axis=1, keepdims=True)
        return weights if self.scales is None else weights * self.scales[chosen], chosen


def mix(
    x: Float[Array, "tokens width"],
    routed_by: Float[Array, "tokens width"],
    router: Router,
    apply: Callable[[Float[Array, "rows width"], Int[Array, " experts"]], Array],
    used: Int[Array, ""] | None,
) -> Float[Array, "tokens width"]:
    """`apply` gets a row for each token and expert, sorted by expert, and each expert's count.

    The padding past `used` sorts last, is in no expert's count, and gives zeros.
    """
    (weights, chosen), experts = router(routed_by), len(router.matrix)
    is_token = jnp.arange(len(x))[:, None] < (len(x) if used is None else used)
    chosen = jnp.where(is_token, chosen, experts).ravel()
    counts = (chosen[:, None] == jnp.arange(experts)).sum(axis=0, dtype=jnp.int32)
    order = jnp.argsort(chosen)
    outputs = apply(x[order // router.per_token], counts)
    # A gather and a sum by rank, where a scatter would add in any order.
    outputs = outputs[jnp.argsort(order).reshape(weights.shape)].astype(jnp.float32)
    total = sum(weights[:, rank, None] * outputs[:, rank] for rank in range(router.per_token))
    return jnp.where(is_token, total, 0).astype(x.dtype)


@dataclass(frozen=True)
class GroupedProduct:
    """A loop over tiles of one expert's rows, so an expert without rows is never read.

    `lax.ragged_dot` would compute every expert for every row, on a CPU and on a GPU.
    """

    name: ClassVar[str] = "XLA's loop over experts"

    def __call__(
        self,
        x: Float[Array, "rows in"],
        stack: Float[Array, "experts in out"],
        counts: Int[Array, " experts"],
    ) -> Float[Array, "rows out"]:
        """Each expert takes the next `counts` rows. Any that are left may give anything."""
        precision = EXACT if x.dtype == jnp.float32 else None

        def product(rows: Array, expert: Array) -> Array:
            return jnp.dot(rows, stack[expert].astype(x.dtype), precision=precision)

        return _by_tiles(x, counts, product, stack.shape[2])

    def quantized(
        self, x: Float[Array, "rows in"], matrix: QuantizedMatrix, counts: Int[Array, " experts"]
    ) -> Float[Array, "rows out"]:
        outputs = matrix.scales.shape[1] // len(counts)

        def product(rows: Array, expert: Array) -> Array:
            return matrix.column_range(expert * outputs, outputs).product(rows, x.dtype)

        return _by_tiles(x, counts, product, outputs)


def _by_tiles(
    x: Float[Array, "rows in"],
    counts: Int[Array, " experts"],
    product: Callable[[Float[Array, "tile in"], Array], Float[Array, "tile out"]],
    outputs: int,
) -> Float[Array, "rows out"]:
    tile = min(max(2 * len(x) // len(counts), MIN_TILE), MAX_TILE, len(x))
    tiles = -(-counts // tile)
    first_row, first_tile = jnp.cumsum(counts) - counts, jnp.cumsum(tiles) - tiles
    padded = jnp.pad(x, [(0, tile), (0, 0)])

    def add_tile(index: Array, y: Array) -> Array:
        """A tile may run past its expert's rows. Later tiles overwrite those."""
        expert = (first_tile <= index).sum() - 1
        start = first_row[expert] + (index - first_tile[expert]) * tile
        rows = lax.dynamic_slice_in_dim(padded, start, tile)
        return lax.dynamic_update_slice_in_dim(y, product(rows, expert), start, axis=0)

    blank = jnp.zeros((len(padded), outputs), x.dtype)
    return lax.fori_loop(0, tiles.sum(), add_tile, blank)[: len(x)]
