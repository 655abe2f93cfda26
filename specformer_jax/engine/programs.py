"""The decoder's functions, mapped over a mesh and ready to compile."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Wrapped
from jaxtyping import Array, Int, PyTree

from specformer_jax.drafters.frozen_embeddings import drafter_specs
from specformer_jax.engine.state import Memory, Rows
from specformer_jax.engine.step import Decoder, Weights
from specformer_jax.models.mesh import DATA, MODEL
from specformer_jax.models.weights import weight_specs

# Each device has a memory of its own, for its slots and its heads. No other ever reads it.
MEMORY = P((DATA, MODEL))
ROWS = P(DATA)


@dataclass(frozen=True)
class Programs:
    """Slots, and the rows of a call, are counted for one part of the data axis."""

    decoder: Decoder
    mesh: Mesh

    def new_memory(self, slots: int, capacity: int) -> Wrapped:
        return jax.jit(self._map(partial(self.decoder.new_memory, slots, capacity), (), MEMORY))

    def memory_layout(self, slots: int, capacity: int) -> Memory:
        """Shapes and shardings to compile for, which take no memory yet."""
        sharding, shapes = (
            NamedSharding(self.mesh, MEMORY),
            jax.eval_shape(self.new_memory(slots, capacity)),
        )
        return jax.tree.map(lambda x: x.update(sharding=sharding), shapes)

    def prefill(self) -> Wrapped:
        return self._over_rows(self.decoder.prefill, ROWS)

    def burst(self, k: int) -> Wrapped:
        return self._over_rows(partial(self.decoder.burst, k=k), P())

    def copy_slot(self) -> Wrapped:
        def copy_slot(memory: Memory, pair: Int[Array, "1 2"]) -> Memory:
            return memory.copy_slot(pair[0, 0], pair[0, 1])

        return jax.jit(self._map(copy_slot, (MEMORY, ROWS), MEMORY), donate_argnums=0)

    def _over_rows(self, function: Callable[..., PyTree], last_spec: P) -> Wrapped:
        def program(weights: Weights, memory: Memory, rows: Rows, last: Array) -> PyTree:
            specs = Weights(weight_specs(self.decoder.model.config), drafter_specs(weights.drafter))
            mapped = self._map(function, (specs, MEMORY, ROWS, last_spec), (MEMORY, ROWS))
            return mapped(weights, memory, rows, last)

        return jax.jit(program, donate_argnums=1)

    def _map(self, function: Callable[..., PyTree], inputs: PyTree, outputs: PyTree) -> Callable:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )
