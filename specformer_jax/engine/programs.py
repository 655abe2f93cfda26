"""The step functions, mapped over a mesh and ready to compile."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Wrapped
from jaxtyping import PyTree

from specformer_jax.engine import sequence_table
from specformer_jax.engine.sequence_table import Rows
from specformer_jax.engine.speculation.budget import StepShape
from specformer_jax.engine.speculation.memory import TableUpdate
from specformer_jax.engine.state import BatchState, CacheState, Weights
from specformer_jax.engine.step import StepFunctions
from specformer_jax.models.mesh import DATA, MODEL
from specformer_jax.models.weights import weight_specs
from specformer_jax.ops.cache import CacheShape

# Each device has a cache of its own, for its sequences and its heads. No other ever reads it.
CACHE = P((DATA, MODEL))
ROWS, STEPS = P(DATA), P(None, DATA)


@dataclass(frozen=True)
class Programs:
    """The pool, and the rows of a call, are counted for one part of the data axis."""

    functions: StepFunctions
    mesh: Mesh

    def new_cache(self, shape: CacheShape) -> Wrapped:
        return jax.jit(self._map(partial(self.functions.new_cache, shape), (), CACHE))

    def layout(self, arrays: PyTree, spec: P) -> PyTree:
        """Shapes and shardings to compile for, which take no memory."""
        sharding = NamedSharding(self.mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays
        )

    def prefill(self, size: int) -> Wrapped:
        return self._over_rows(partial(self.functions.prefill, size=size), [ROWS], ROWS)

    def decode(self, shape: StepShape) -> Wrapped:
        return self._over_rows(partial(self.functions.multi_step, shape=shape), [P(), P()], STEPS)

    def propose(self, shape: StepShape) -> Wrapped:
        return self._over_rows(partial(self.functions.propose, shape=shape), [P(), ROWS], ROWS)

    def read(self, shape: StepShape) -> Wrapped:
        return self._over_rows(partial(self.functions.read, shape=shape), [ROWS], CACHE)

    def accept(self, shape: StepShape) -> Wrapped:
        inputs = [ROWS, CACHE, ROWS, ROWS]
        return self._over_rows(partial(self.functions.accept, shape=shape), inputs, STEPS)

    @cached_property
    def admit(self) -> Wrapped:
        return jax.jit(self._map(sequence_table.admit, ROWS, ROWS), donate_argnums=0)

    @cached_property
    def edit_pages(self) -> Wrapped:
        return jax.jit(self._map(sequence_table.edit_pages, ROWS, ROWS), donate_argnums=0)

    @cached_property
    def remember(self) -> Wrapped:
        return jax.jit(self._map(TableUpdate.apply, P(), P()), donate_argnums=1)

    @cached_property
    def copy_state(self) -> Wrapped:
        return jax.jit(self._map(CacheState.copy_state, (CACHE, ROWS), CACHE), donate_argnums=0)

    @cached_property
    def clear(self) -> Wrapped:
        return jax.jit(self._map(CacheState.clear, (CACHE, ROWS), CACHE), donate_argnums=0)

    def _over_rows(self, function: Callable[..., PyTree], inputs: list[P], result: P) -> Wrapped:
        """(weights, cache, table, rows, *inputs) -> (cache, table, result)."""
        config, drafter = self.functions.model.config, self.functions.drafter

        def on_a_device(
            weights: Weights, cache: CacheState, table: BatchState, rows: Rows, *rest: PyTree
        ) -> tuple[CacheState, BatchState, PyTree]:
            batch = sequence_table.gather(table, rows, config)
            after, view, output = function(weights, cache.view(batch.blocks), batch, *rest)
            table = sequence_table.write_back(table, rows, batch, after)
            return cache.merge(view, batch.blocks), table, output

        def program(weights: Weights, *rest: PyTree) -> PyTree:
            own = drafter.partition_specs(weights.drafter) if drafter else P()
            specs = Weights(weight_specs(config), own, memory=P()), CACHE, ROWS, ROWS, *inputs
            return self._map(on_a_device, specs, (CACHE, ROWS, result))(weights, *rest)

        return jax.jit(program, donate_argnums=(1, 2))

    def _map(self, function: Callable[..., PyTree], inputs: PyTree, outputs: PyTree) -> Callable:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )
