"""A config's training and decode programs, for devices that need not exist."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Traced
from jaxtyping import PyTree

from specformer_jax.drafters.base import Drafter
from specformer_jax.drafters.initial import param_shapes, trainable
from specformer_jax.drafters.methods.draft_model import DraftModel, DraftModelSettings
from specformer_jax.drafters.registry import KINDS
from specformer_jax.engine.compiled import CompiledPrograms
from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.kv_cache.pool_size import ON_AN_ACCELERATOR, PoolSize, size_pool
from specformer_jax.engine.programs import Programs
from specformer_jax.engine.scheduler import Scheduler
from specformer_jax.engine.speculation.budget import StepShape
from specformer_jax.engine.speculation.memory import SLOTS
from specformer_jax.engine.speculation.policy import FixedPolicy, fixed_shape
from specformer_jax.engine.state import Weights
from specformer_jax.engine.step import StepFunctions
from specformer_jax.models.compute import Compute
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.mesh import DATA, MODEL
from specformer_jax.models.transformer import Transformer
from specformer_jax.models.weights import Weight, embeds_from_lm_head, weight_table
from specformer_jax.ops.backend import Backend, Columns, TiedTable
from specformer_jax.training.config import TrainConfig
from specformer_jax.training.optimizer import make_optimizer
from specformer_jax.training.packing import empty_packs
from specformer_jax.training.step import Student
from specformer_jax.training.teacher import BATCHES, Teacher

DTYPE = jnp.dtype(jnp.bfloat16)


def bytes_a_chip(tree: PyTree) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


@dataclass(frozen=True)
class Steps:
    """A config's programs, traced from shapes alone."""

    config: TrainConfig
    base: ModelConfig
    mesh: Mesh
    # Untried, since with no chip its trial would fail.
    backend: Backend
    # Of a chip, in bytes.
    memory: float
    # The most tokens of a sequence.
    length: int = 1024
    # It drafts in place of the config's head.
    draft_model: ModelConfig | None = None
    # Packs a layer's matrix of this shape. As in most releases, the LM head stays as it is.
    quantize: Callable[[tuple[int, ...]], PyTree] | None = None

    def teacher(self) -> Traced:
        train, aux_layers = (
            self.config.train,
            trainable(self.config.head, self.base, DTYPE).aux_layers,
        )
        program = Teacher(self._model, self.mesh, aux_layers, DTYPE, train.slice_length).program()
        packs = empty_packs(train.batch_size, train.pack_length).padded_to(self.mesh.size)
        return program.trace(self.base_weights(), self._placed(packs, P(DATA)))

    def student(self, batches: PyTree) -> Traced:
        state, frozen = self.head_in_training()
        program = self._student.step_program(state)
        return program.trace(state, frozen, self._placed(batches, BATCHES))

    def head_in_training(self) -> tuple[PyTree, PyTree]:
        state = self._student.layout(param_shapes(self.config.head, self.base))
        return state, self._frozen(self._array)

    def decode(self, batch: int, k: int, draft_budget: float | None = None) -> Traced:
        """A multi-step call, with a drafter unless `k` is zero."""
        size, programs = self._engine(batch, drafts=k > 0)
        return programs.decode(fixed_shape(size.shard_batch_size, k, draft_budget))

    def prefill(self, batch: int, has_extras: bool = False) -> Traced:
        size, programs = self._engine(batch, drafts=True)
        scheduler = Scheduler(size, FixedPolicy(0, None), self._model.compute.backend.skips_padding)
        scheduler.expect(batch)
        return programs.prefill(scheduler.prefill_rows, has_extras)

    def masked_step(self, batch: int, k: int, part: str) -> Traced:
        """The "propose", "read" or "accept" of a step under a grammar."""
        size, programs = self._engine(batch, drafts=True)
        shape = StepShape(size.shard_batch_size, k)
        if part == "accept":
            return programs.accept(shape, lambda: programs.read(shape))
        return programs.propose(shape) if part == "propose" else programs.read(shape)

    def pool_size(self, batch: int) -> PoolSize:
        return self._engine(batch, drafts=True)[0]

    def _engine(self, batch: int, drafts: bool) -> tuple[PoolSize, CompiledPrograms]:
        drafter, variables = self._drafter() if drafts else (None, {})
        functions = StepFunctions(self._model, drafter)
        remembered = self._array((SLOTS, 4), jnp.uint32) if drafts else None
        weights = Weights(self.base_weights(), variables, remembered)
        limits = EngineConfig(batch_size=batch, max_length=self.length)
        borrowed = variables.get("frozen", {}).get("embedding")
        free = self.memory - bytes_a_chip(weights) + bytes_a_chip(borrowed)
        size = size_pool(functions, limits, ON_AN_ACCELERATOR, self.mesh.shape[DATA], free)
        return size, CompiledPrograms(Programs(functions, self.mesh), weights, size)

    def _drafter(self) -> tuple[Drafter, PyTree]:
        def placed(shapes: PyTree) -> PyTree:
            params = {
                name: self._split(x.shape)
                if name[-1] == "kernel"
                else self._array(x.shape, x.dtype)
                for name, x in flatten_dict(shapes).items()
            }
            return unflatten_dict(params)

        head, compute = self.config.head, replace(self._model.compute, shards=1)
        if self.draft_model:
            settings = DraftModelSettings(kind="draft model", model="random weights")
            params = placed(replace(self, base=self.draft_model).base_weights())
            return DraftModel(settings, self.base, compute, self.draft_model), {"params": params}
        params, frozen = placed(param_shapes(head, self.base)), self._frozen(self._split)
        return KINDS[head.kind](head, self.base, compute), {"params": params, "frozen": frozen}

    def base_weights(self) -> PyTree:
        weights = {}
        for weight in weight_table(self.base):
            shape = weight.stored_shape(self.mesh.shape[MODEL])
            if weight.experts:
                weights[weight.path] = self._experts(weight, weight.experts.count)
            elif self.quantize and weight.is_kernel and weight.path.startswith("layer"):
                weights[weight.path] = self._quantized(weight, self.quantize)
            elif weight.is_kernel:
                weights[weight.path] = self._array(shape[::-1], DTYPE, weight.spec)
            else:
                dtype = jnp.uint16 if weight.is_table else jnp.float32
                weights[weight.path] = self._array(shape, dtype, weight.spec)
        if embeds_from_lm_head(self.base, self.mesh.shape[MODEL]):
            table = TiedTable(self._array(weights["embedding"].shape))
            weights |= {"embedding": table, "lm_head/kernel": table}
        return unflatten_dict(weights, sep="/")

    def _quantized(self, weight: Weight, pack: Callable[[tuple[int, ...]], PyTree]) -> PyTree:
        """Each device's arrays, joined as `place_pieces` does."""
        shards = self.mesh.shape[MODEL]
        outputs, inputs = weight.stored_shape(shards)
        parts = shards if weight.split == "in" else 1
        return jax.tree.map(
            lambda x: self._array((parts * x.shape[0], outputs), x.dtype, weight.spec),
            pack((outputs, inputs // parts)),
        )

    def _experts(self, weight: Weight, count: int) -> PyTree:
        """Each device's [experts, in, out], joined as `load_experts` does."""
        shards = self.mesh.shape[MODEL]
        rows, inputs = weight.stored_shape(shards)
        if weight.split == "out":
            return self._array(
                (count, inputs * shards, rows // count // shards), DTYPE, weight.spec
            )
        return self._array((count * shards, inputs // shards, rows // count), DTYPE, weight.spec)

    @property
    def _student(self) -> Student:
        train, drafter = self.config.train, trainable(self.config.head, self.base, DTYPE)
        optimizer = make_optimizer(train, 1000, drafter.compute)
        return Student(drafter, optimizer, self.mesh, train.slice_length)

    @property
    def _model(self) -> Transformer:
        return Transformer(self.base, Compute(self.backend, DTYPE, self.mesh.shape[MODEL]))

    def _frozen(self, matrix: Callable[..., PyTree]) -> PyTree:
        weights, size = self.base_weights(), self.config.head.vocabulary or self.base.vocab_size
        return {
            "embedding": weights["embedding"],
            "norm": weights["norm"]["scale"],
            "lm_head": matrix((self.base.width, size)),
            "tokens": self._array((size,), jnp.int32),
            "columns": self._array((self.base.vocab_size,), jnp.int32),
        }

    def _split(self, shape: tuple[int, ...]) -> PyTree:
        """A drafter's matrix, as `place_matrix` lays it out."""
        shards, stored = self.mesh.shape[MODEL], jax.ShapeDtypeStruct(shape[::-1], DTYPE)
        packed = jax.eval_shape(lambda x: self.backend.pack_int8(x, DTYPE), stored)
        if shards == 1 or shape[1] % shards:
            return self._placed(packed, P())
        return Columns(self._placed(packed, P(None, MODEL)), MODEL)

    def _placed(self, tree: PyTree, spec: P) -> PyTree:
        return jax.tree.map(lambda x: self._array(x.shape, x.dtype, spec), tree)

    def _array(
        self, shape: tuple[int, ...], dtype: object = DTYPE, spec: P | None = None
    ) -> PyTree:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec or P()))
