"""Training batches for packs: from the cache, from distillation's states, or from the teacher."""

import hashlib
import itertools
from collections.abc import Sequence
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from specformer_jax.distill.recording import HiddenStates, Recording
from specformer_jax.drafters.initial import trainable
from specformer_jax.drafters.placement import distribute
from specformer_jax.drafters.training_batch import TrainingBatch
from specformer_jax.models.loader import ModelSource
from specformer_jax.models.mesh import DATA
from specformer_jax.training.batch_cache import BatchCache, cache_folder, open_cache
from specformer_jax.training.config import TrainConfig
from specformer_jax.training.packing import Packs
from specformer_jax.training.teacher import BATCHES, LIKELY_TOKENS, Teacher


class BatchSource:
    def __init__(
        self,
        model: ModelSource,
        aux_layers: tuple[int, ...],
        slice_length: int,
        cache: BatchCache | None = None,
    ) -> None:
        self._model, self._cache = model, cache
        # Rounded whether or not they fit in the cache, so that its size changes little.
        dtype = jnp.bfloat16 if cache else model.compute.dtype
        self._teacher = Teacher(model.module, model.mesh, aux_layers, dtype, slice_length)
        self._program = self._teacher.program()
        precision = str(model.compute.precision)
        if model.in_int8:
            precision += " int8"
        self._identity = repr((model.fingerprint, precision, aux_layers, LIKELY_TOKENS))

    @classmethod
    def of(cls, config: TrainConfig, model: ModelSource) -> "BatchSource":
        aux_layers = trainable(config.head, model.config).aux_layers
        return cls(model, aux_layers, config.train.slice_length, open_cache(config))

    def __call__(self, packs: Packs) -> TrainingBatch:
        """One batch for each pack, and empty ones to make it even over the devices."""
        mesh, cache = self._model.mesh, self._cache
        packs = packs.padded_to(mesh.size)
        if cache is None:
            return self._teach(packs)
        keys = [self._key(*packs.take([pack])) for pack in range(len(packs.tokens))]
        batches = [cache.get(key) for key in keys]
        missing = (pack for pack, batch in enumerate(batches) if batch is None)
        while chosen := list(itertools.islice(missing, mesh.size)):
            part = packs.take(chosen).padded_to(mesh.size)
            taught = jax.device_get(self._teach(part, *self._recorded(part, cache)))
            for place, pack in enumerate(chosen):
                batch = batches[pack] = TrainingBatch._make(x[place] for x in taught)
                cache.put(keys[pack], batch, self._sequence_keys(packs.take([pack])))
        return distribute(jax.tree.map(lambda *xs: np.stack(xs), *batches), mesh, BATCHES)

    @cached_property
    def _params(self) -> PyTree[Array]:
        return self._model.load().params

    def recording(self) -> Recording:
        """For distillation to fill the cache with."""

        def store(tokens: Sequence[int], hidden_states: HiddenStates) -> None:
            if self._cache:
                self._cache.put_sequence(self._key(np.array(tokens, np.int32)), hidden_states)

        return Recording(self._teacher.recorded_layers, store)

    def _recorded(self, packs: Packs, cache: BatchCache) -> tuple[np.ndarray, ...]:
        """The packs' hidden states, or nothing if any sequence's are missing."""
        shape = len(self._teacher.recorded_layers), self._model.config.width
        states = np.zeros((*packs.tokens.shape, *shape), jnp.bfloat16)
        for where, key in zip(packs.sequences(), self._sequence_keys(packs), strict=True):
            if (found := cache.get_sequence(key)) is None:
                return ()
            states[where] = found
        return (states,)

    def _sequence_keys(self, packs: Packs) -> list[str]:
        return [self._key(packs.tokens[where]) for where in packs.sequences()]

    def _teach(self, packs: Packs, *recorded: np.ndarray) -> TrainingBatch:
        inputs = distribute((*packs, *recorded), self._model.mesh, P(DATA))
        return self._program(self._params, inputs)

    def _key(self, *arrays: np.ndarray) -> str:
        content = self._identity.encode() + b"".join(x.tobytes() for x in arrays)
        return hashlib.sha256(content).hexdigest()[:32]


def records_states(config: TrainConfig, model: ModelSource) -> bool:
    """On an accelerator the teacher costs little beside distillation, and memory is scarce."""
    data = config.data
    is_lookup = data.head in (None, "none", "lookup") and not data.draft_model
    return model.is_on_cpu and is_lookup and data.answers == "model" and bool(cache_folder(config))
