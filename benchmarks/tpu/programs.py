"""A config's training and decode programs, for devices that need not exist."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Traced
from jaxtyping import PyTree

from specformer_jax.drafters.base import Drafter
from specformer_jax.drafters.initial import param_shapes, trainable
from specformer_jax.drafters.methods.draft_model import DraftModel, DraftModelSettings
from specformer_jax.drafters.registry import KINDS
from specformer_jax.engine.cache_size import CacheSize
from specformer_jax.engine.model_runner import dummy_batch, no_proposal
from specformer_jax.engine.programs import ROWS, Programs
from specformer_jax.engine.speculation.budget import DraftBudget
from specformer_jax.engine.speculation.policy import FixedPolicy
from specformer_jax.engine.state import CacheState, Weights
from specformer_jax.engine.step import Decoder
from specformer_jax.models.compute import Compute
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.loader import choose_compute
from specformer_jax.models.mesh import DATA, MODEL
from specformer_jax.models.transformer import Transformer
from specformer_jax.models.weights import weight_table
from specformer_jax.ops.pallas import PallasBackend
from specformer_jax.ops.xla import Columns
from specformer_jax.sampling.guidance import Guidance
from specformer_jax.training.config import TrainConfig
from specformer_jax.training.optimizer import make_optimizer
from specformer_jax.training.packing import empty_packs
from specformer_jax.training.step import Student
from specformer_jax.training.teacher import BATCHES, Teacher

DTYPE = jnp.dtype(jnp.bfloat16)


@dataclass(frozen=True)
class Steps:
    """A config's programs, traced from shapes alone."""

    config: TrainConfig
    base: ModelConfig
    mesh: Mesh
    # Of a slot.
    length: int = 1024
    # It drafts in place of the config's head.
    draft_model: ModelConfig | None = None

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
        size = self._size(batch)
        shape = FixedPolicy(k, draft_budget).shapes(size)[-1]
        programs, weights, cache = self._engine(size, drafts=k > 0)
        rows = self._placed(dummy_batch(size, shape.rows), ROWS)
        rest = self._placed((DraftBudget.of(shape), np.int32(0)), P())
        return programs.decode(shape).trace(weights, cache, rows, *rest)

    def prefill(self, batch: int) -> Traced:
        size = self._size(batch)
        programs, weights, cache = self._engine(size, drafts=True)
        rows = self._placed(dummy_batch(size, size.prefill_rows), ROWS)
        return programs.prefill().trace(weights, cache, rows, rows.slot, rows.slot)

    def guided(self, batch: int, k: int, part: str) -> Traced:
        """The "prefill", "propose" or "verify" of requests with a grammar or penalties."""
        size = self._size(batch)
        shape = FixedPolicy(k, None).shapes(size)[-1]
        programs, weights, cache = self._engine(size, drafts=True)
        rows = dummy_batch(size, size.prefill_rows if part == "prefill" else shape.rows)
        count = len(rows.slot)
        tokens = count if part == "prefill" else size.shards * shape.tokens
        inputs = rows, no_proposal(count, k), Guidance.none(count, tokens, self.base.vocab_size)
        rows, proposal, guidance = self._placed(inputs, ROWS)
        if part == "prefill":
            return programs.prefill().trace(weights, cache, rows, rows.slot, rows.slot, guidance)
        if part == "verify":
            return programs.verify(shape).trace(weights, cache, rows, proposal, guidance)
        budget = self._placed(DraftBudget.of(shape), P())
        return programs.propose(shape).trace(weights, cache, rows, budget, proposal.drafts)

    def _size(self, batch: int) -> CacheSize:
        shards = self.mesh.shape[DATA]
        spare = self._model.compute.backend.prefill_chunk
        return CacheSize(shards, -(-batch // shards), self.length, spare)

    def _engine(self, size: CacheSize, drafts: bool) -> tuple[Programs, Weights, CacheState]:
        drafter, variables = self._drafter() if drafts else (None, {})
        programs = Programs(Decoder(self._model, drafter), self.mesh)
        weights = Weights(self.base_weights(), variables)
        return programs, weights, programs.cache_layout(size.slots, size.capacity)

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
            if weight.is_kernel:
                weights[weight.path] = self._array(shape[::-1], DTYPE, weight.spec)
            else:
                dtype = jnp.uint16 if weight.is_table else jnp.float32
                weights[weight.path] = self._array(shape, dtype, weight.spec)
        return unflatten_dict(weights, sep="/")

    @property
    def _student(self) -> Student:
        train, drafter = self.config.train, trainable(self.config.head, self.base, DTYPE)
        optimizer = make_optimizer(train, 1000, drafter.compute)
        return Student(drafter, optimizer, self.mesh, train.slice_length)

    @property
    def _model(self) -> Transformer:
        if self.mesh.devices.flat[0].platform == "tpu":  # With no chip, its trial would fail.
            return Transformer(self.base, Compute(PallasBackend(), DTYPE, self.mesh.shape[MODEL]))
        return Transformer(self.base, choose_compute(self.base, self.mesh, DTYPE.name))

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
        if shape[1] % self.mesh.shape[MODEL]:
            return self._array(shape)
        return Columns(self._array(shape, DTYPE, P(None, MODEL)), MODEL)

    def _placed(self, tree: PyTree, spec: P) -> PyTree:
        return jax.tree.map(lambda x: self._array(x.shape, x.dtype, spec), tree)

    def _array(
        self, shape: tuple[int, ...], dtype: object = DTYPE, spec: P | None = None
    ) -> PyTree:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec or P()))
