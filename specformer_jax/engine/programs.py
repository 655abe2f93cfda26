"""The step functions, mapped over a mesh and ready to compile."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Wrapped
from jaxtyping import PyTree

from specformer_jax.drafters.placement import drafter_specs
from specformer_jax.engine.speculation.budget import StepShape
from specformer_jax.engine.speculation.memory import Update
from specformer_jax.engine.state import BatchState, CacheState, Weights
from specformer_jax.engine.step import StepFunctions
from specformer_jax.models.mesh import DATA, MODEL
from specformer_jax.models.weights import weight_specs
from specformer_jax.ops.cache import CacheShape

# Each device has a cache of its own, for its sequences and its heads. No other ever reads it.
CACHE = P((DATA, MODEL))
ROWS = P(DATA)


@dataclass(frozen=True)
class Programs:
    """The pool, and the rows of a call, are counted for one part of the data axis."""

    functions: StepFunctions
    mesh: Mesh

    def new_cache(self, shape: CacheShape) -> Wrapped:
        return jax.jit(self._map(partial(self.functions.new_cache, shape), (), CACHE))

    def cache_layout(self, shape: CacheShape) -> CacheState:
        """Shapes and shardings to compile for, which take no memory yet."""
        shapes = jax.eval_shape(self.new_cache(shape))
        return jax.tree.map(lambda x: x.update(sharding=NamedSharding(self.mesh, CACHE)), shapes)

    def prefill(self, chunk: int) -> Wrapped:
        return self._over_batch(partial(self.functions.prefill, chunk=chunk), ROWS)

    def decode(self, shape: StepShape) -> Wrapped:
        multi_step = partial(self.functions.multi_step, shape=shape)
        return self._over_batch(multi_step, P(None, DATA), shared=2)

    def propose(self, shape: StepShape) -> Wrapped:
        return self._over_batch(partial(self.functions.propose, shape=shape), ROWS, shared=1)

    def verify(self, shape: StepShape) -> Wrapped:
        return self._over_batch(partial(self.functions.verify, shape=shape), ROWS)

    @cached_property
    def remember(self) -> Wrapped:
        return jax.jit(self._map(Update.apply, P(), P()), donate_argnums=1)

    @cached_property
    def copy_state(self) -> Wrapped:
        return jax.jit(self._map(CacheState.copy_state, (CACHE, ROWS), CACHE), donate_argnums=0)

    @cached_property
    def clear(self) -> Wrapped:
        return jax.jit(self._map(CacheState.clear, (CACHE, ROWS), CACHE), donate_argnums=0)

    def _over_batch(self, function: Callable[..., PyTree], result: P, shared: int = 0) -> Wrapped:
        """After the batch come so many inputs that all rows share, and then the rows' own."""

        def program(
            weights: Weights, cache: CacheState, batch: BatchState, *rest: PyTree
        ) -> PyTree:
            model, drafter = weight_specs(self.functions.model.config), self.functions.drafter
            is_sharded_alike = drafter is not None and drafter.shares_cache
            own = {"params": model} if is_sharded_alike else drafter_specs(weights.drafter)
            specs = Weights(model, own, memory=P())
            inputs = specs, CACHE, ROWS, *[P()] * shared, *[ROWS] * (len(rest) - shared)
            return self._map(function, inputs, (CACHE, result))(weights, cache, batch, *rest)

        return jax.jit(program, donate_argnums=1)

    def _map(self, function: Callable[..., PyTree], inputs: PyTree, outputs: PyTree) -> Callable:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )
