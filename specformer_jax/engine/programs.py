"""The decoder's functions, mapped over a mesh and ready to compile."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Wrapped
from jaxtyping import Array, Int, PyTree

from specformer_jax.drafters.placement import drafter_specs
from specformer_jax.engine.speculation.budget import StepShape
from specformer_jax.engine.state import BatchState, CacheState, Weights
from specformer_jax.engine.step import Decoder
from specformer_jax.models.mesh import DATA, MODEL
from specformer_jax.models.weights import weight_specs

# Each device has a cache of its own, for its slots and its heads. No other ever reads it.
CACHE = P((DATA, MODEL))
ROWS = P(DATA)


@dataclass(frozen=True)
class Programs:
    """Slots, and the rows of a call, are counted for one part of the data axis."""

    decoder: Decoder
    mesh: Mesh

    def new_cache(self, slots: int, capacity: int) -> Wrapped:
        return jax.jit(self._map(partial(self.decoder.new_cache, slots, capacity), (), CACHE))

    def cache_layout(self, slots: int, capacity: int) -> CacheState:
        """Shapes and shardings to compile for, which take no memory yet."""
        shapes = jax.eval_shape(self.new_cache(slots, capacity))
        return jax.tree.map(lambda x: x.update(sharding=NamedSharding(self.mesh, CACHE)), shapes)

    def prefill(self) -> Wrapped:
        return self._over_batch(self.decoder.prefill, ROWS)

    def decode(self, shape: StepShape) -> Wrapped:
        multi_step = partial(self.decoder.multi_step, shape=shape)
        return self._over_batch(multi_step, P(None, DATA), shared=2)

    def propose(self, shape: StepShape) -> Wrapped:
        return self._over_batch(partial(self.decoder.propose, shape=shape), ROWS, shared=1)

    def verify(self, shape: StepShape) -> Wrapped:
        return self._over_batch(partial(self.decoder.verify, shape=shape), ROWS)

    def copy_slot(self) -> Wrapped:
        def copy_slot(cache: CacheState, pair: Int[Array, "1 2"]) -> CacheState:
            return cache.copy_slot(pair[0, 0], pair[0, 1])

        return jax.jit(self._map(copy_slot, (CACHE, ROWS), CACHE), donate_argnums=0)

    def clear_slot(self) -> Wrapped:
        clear = self._map(lambda cache, slot: cache.clear_slot(slot[0]), (CACHE, ROWS), CACHE)
        return jax.jit(clear, donate_argnums=0)

    def _over_batch(self, function: Callable[..., PyTree], result: P, shared: int = 0) -> Wrapped:
        """After the batch come so many inputs that all rows share, and then the rows' own."""

        def program(
            weights: Weights, cache: CacheState, batch: BatchState, *rest: PyTree
        ) -> PyTree:
            specs = Weights(weight_specs(self.decoder.model.config), drafter_specs(weights.drafter))
            inputs = specs, CACHE, ROWS, *[P()] * shared, *[ROWS] * (len(rest) - shared)
            return self._map(function, inputs, (CACHE, result))(weights, cache, batch, *rest)

        return jax.jit(program, donate_argnums=1)

    def _map(self, function: Callable[..., PyTree], inputs: PyTree, outputs: PyTree) -> Callable:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )
