"""A run's memory and time, worked out from its config before anything loads.

The memory is checked against the TPU compiler's own count: see docs/accelerators.md.
"""

import math
import statistics
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from specformer_jax.distill.config import SELF
from specformer_jax.distill.corpus_folder import corpus_folder, is_started
from specformer_jax.distill.turns import rewrites_history
from specformer_jax.drafters.base import TrainedDrafter
from specformer_jax.drafters.initial import param_shapes, trainable
from specformer_jax.engine.kv_cache.pool_size import LOOKAHEAD, MAX_MEMORY
from specformer_jax.errors import SpecformerError
from specformer_jax.models.chips import Chip
from specformer_jax.models.compute import Compute
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.loader import ModelSource
from specformer_jax.models.memory import (
    BFLOAT16,
    FLOAT32,
    count_bytes,
    matrix_itemsize,
    matrix_weights,
    mean_itemsize,
    weight_bytes,
)
from specformer_jax.models.mesh import DATA, MODEL, parse_mesh
from specformer_jax.models.transformer import Transformer
from specformer_jax.ops import Backend
from specformer_jax.ops.cache import CacheShape
from specformer_jax.tokenizer.tokenizer import Tokenizer
from specformer_jax.training.batch_source import records_states
from specformer_jax.training.config import TrainConfig
from specformer_jax.training.optimizer import muon_flops

# Assumed, for the hours: the shares of a chip's peaks that are reached.
ARITHMETIC_SHARE, BANDWIDTH_SHARE = 0.35, 0.5
# Fitted to runs on two cores: the shares of a CPU's measured limits that are reached, and how much
# faster its 8-bit products are.
CPU_BANDWIDTH_SHARE, CPU_TARGET_SHARE, CPU_HEAD_SHARE, INT8_GAIN = 0.8, 0.8, 0.6, 2.5
# The corpus's tokens for each answer token. Where the template rewrites the history, each turn is
# a sequence of its own. The model's own prompts are long beside their answers.
WITH_KEPT_HISTORY, WITH_REWRITTEN_HISTORY, WITH_OWN_PROMPTS = 1.3, 2.4, 1.8


class Rates(NamedTuple):
    """What one device reaches, a second."""

    bytes_read: float
    target_flops: float
    head_flops: float

    @classmethod
    def of(cls, bytes_per_second: float, flops_per_second: float) -> "Rates":
        """From an accelerator's peaks."""
        flops = flops_per_second * ARITHMETIC_SHARE
        return cls(bytes_per_second * BANDWIDTH_SHARE, flops, flops)

    @classmethod
    def on(cls, model: ModelSource, bytes_per_second: float, flops_per_second: float) -> "Rates":
        """From the measured limits of one of the model's devices."""
        if not model.is_on_cpu:
            return cls.of(bytes_per_second, flops_per_second)
        gain = INT8_GAIN if model.in_int8 else 1
        bandwidth, flops = (x / model.mesh.size for x in (bytes_per_second, flops_per_second))
        return cls(
            bandwidth * CPU_BANDWIDTH_SHARE, flops * CPU_TARGET_SHARE * gain, flops * CPU_HEAD_SHARE
        )


class Estimate(NamedTuple):
    bytes_per_chip: int
    # None where the config does not say how large the corpus is.
    chip_hours: float | None


@dataclass(frozen=True)
class CostModel:
    """Bytes are for one device. Parts are named by what would shrink them."""

    config: TrainConfig
    model: ModelConfig
    devices: int
    shards: int
    hosts: int
    # Of activations, and of the target model's matrices.
    itemsize: int
    matrix_itemsize: float
    rewrites_history: bool = False
    records_states: bool = False

    @classmethod
    def on_chips(
        cls, config: TrainConfig, model: ModelConfig, chips: int, hosts: int = 1
    ) -> "CostModel":
        axes = parse_mesh(config.mesh_shape)
        shards, itemsize = axes.get(MODEL, 1), jnp.dtype(config.dtype or "bfloat16").itemsize
        devices = shards * axes.get(DATA, max(chips // shards, 1))
        return cls(config, model, devices, shards, hosts, itemsize, itemsize)

    @classmethod
    def of(cls, config: TrainConfig, model: ModelSource) -> "CostModel":
        in_bytes = config.quantization == "int8"
        matrices = 1 if in_bytes else matrix_itemsize(model.config, model.compute)
        layout = model.mesh.size, model.compute.shards, jax.process_count()
        sizes = model.compute.dtype.itemsize, matrices
        records = records_states(config, model) and not is_started(corpus_folder(config))
        return cls(config, model.config, *layout, *sizes, records_states=records)

    def with_template(self, tokenizer: Tokenizer) -> "CostModel":
        is_chat = tokenizer.has_template and not self.config.data.raw
        return replace(self, rewrites_history=is_chat and rewrites_history(tokenizer))

    @property
    def tokens_an_answer_token(self) -> float:
        sources = self.config.data.prompt_sources
        given = WITH_REWRITTEN_HISTORY if self.rewrites_history else WITH_KEPT_HISTORY
        ratios = [max(WITH_OWN_PROMPTS, given) if s.path == SELF else given for s in sources]
        return statistics.fmean(ratios, [source.weight for source in sources])

    @cached_property
    def head_weights(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self._head_shapes))

    def steps(self, answers: int) -> int:
        train = self.config.train
        packs = answers * self.tokens_an_answer_token / self._pack
        by_epochs = math.ceil(train.epochs * packs / train.batch_size)
        return by_epochs if train.steps is None else train.steps

    def cache_bytes(self, answers: int) -> float:
        """Of the hidden states of a whole corpus, on disk."""
        a_token = len(self._drafter.aux_layers) * self.model.width * BFLOAT16
        return answers * self.tokens_an_answer_token * a_token

    def distillation(self) -> dict[str, float]:
        cache = self._rows * self._sequence_bytes(self._longest + LOOKAHEAD)
        return {**self._weights, "lower data.batch_size or data.max_length": cache / MAX_MEMORY}

    def training(self) -> dict[str, float]:
        model, train, drafter, pack = self.model, self.config.train, self._drafter, self._pack
        # Master weights and moments are spread. The working copy and the gradient's sum are not.
        moments = 1 if train.optimizer == "muon" else 2
        per_weight = FLOAT32 * (1 + moments) / self.devices + self.itemsize + FLOAT32
        lm_head = drafter.vocabulary_size * model.width * self.itemsize
        validation = self.config.data.validation_prompts * self._longest / pack
        if self.rewrites_history:
            validation *= WITH_REWRITTEN_HISTORY / WITH_KEPT_HISTORY
        packs = sum(math.ceil(n / self.devices) for n in (train.batch_size, validation))
        aux_layers, spec = len(drafter.aux_layers), drafter.spec
        per_anchor = (
            self.config.head.depth * 2 * FLOAT32 * drafter.vocabulary_size
            + drafter.mlp_passes * 6 * self.itemsize * spec.mlp_width
            + drafter.context_passes * (2 * FLOAT32 + self.itemsize) * spec.heads * pack
        )
        return {
            **self._weights,
            "make the head smaller (head.depth, head.vocabulary, or its widths)": (
                self.head_weights * per_weight + lm_head
            ),
            "lower train.batch_size, train.pack_length or data.validation_prompts": (
                (packs + self.shards) * pack * aux_layers * model.width * self.itemsize
            ),
            "lower train.slice_length": min(train.slice_length, pack) * per_anchor,
        }

    @property
    def peak_bytes(self) -> int:
        return int(max(sum(parts.values()) for parts in (self.distillation(), self.training())))

    def check(self, free: float, *, distills: bool = True, trains: bool = True) -> None:
        phases = {"Distillation": self.distillation} if distills else {}
        for phase, parts_of in (phases | ({"Training": self.training} if trains else {})).items():
            parts = parts_of()
            if (needed := sum(parts.values())) > free:
                largest_first = sorted(parts, key=lambda advice: -parts[advice])
                advices = [f"{advice} ({parts[advice] / 1e9:.1f} GB)" for advice in largest_first]
                raise SpecformerError(
                    f"{phase} needs about {needed / 1e9:.1f} GB a device, and there is "
                    f"{free / 1e9:.1f} GB. By the memory that each takes now: {'; '.join(advices)}."
                )

    def estimate(self, chip: Chip) -> Estimate:
        """A run that would not fit the chips is refused."""
        self.check(chip.usable_bytes)
        if (answers := self.config.data.answer_tokens) is None:
            return Estimate(self.peak_bytes, None)
        seconds = self.seconds(answers, Rates.of(chip.bytes_per_second, chip.flops_per_second))
        return Estimate(self.peak_bytes, sum(seconds.values()) / 3600)

    def seconds(self, answers: int, rates: Rates) -> dict[str, float]:
        """Of each phase, added up over the devices. Drafts in distillation count for nothing."""
        train, steps = self.config.train, self.steps(answers)
        tokens = float(steps * train.batch_size * self._pack)
        teaching = tokens * self._target_weights
        if train.cache_gb * 1e9 >= self.cache_bytes(answers) and self.hosts == 1:
            teaching = min(teaching, answers * self.tokens_an_answer_token * self._target_weights)
            if self.records_states:  # Only the LM head is left.
                teaching = min(teaching, answers * self.model.vocab_size * self.model.width)
        # As if every weight of the head served every draft position, which is the most.
        a_draft: float = (
            6 * self.head_weights + 4 * self._drafter.vocabulary_size * self.model.width
        )
        a_draft /= INT8_GAIN if self.config.trains_in_int8 else 1
        drafts = tokens / self.tokens_an_answer_token * self.config.head.depth
        updates = steps * muon_flops(self._head_shapes) if train.optimizer == "muon" else 0
        is_generated = self.config.data.answers == "model"
        return {
            "distillation": self._distilling_seconds(answers, rates) if is_generated else 0,
            "teacher": 2 * teaching / rates.target_flops,
            "head": (drafts * a_draft + updates) / rates.head_flops,
        }

    def _distilling_seconds(self, answers: int, rates: Rates) -> float:
        """A step reads the weights and a cache that is half full, or is bound by arithmetic."""
        itemsize = mean_itemsize(self.model, self.matrix_itemsize)
        moved = matrix_weights(self.model, self._rows) * itemsize / self.shards
        moved += self._rows * self._sequence_bytes(self._longest // 2)
        flops = 2 * self._target_weights * self._rows * self.tokens_an_answer_token / self.shards
        step = max(moved / rates.bytes_read, flops / rates.target_flops)
        return answers / self._rows * step * self.shards

    @property
    def _weights(self) -> dict[str, float]:
        size = weight_bytes(self.model, self.shards, self.matrix_itemsize)
        return {"raise the model axis of mesh, or use larger devices": size}

    @cached_property
    def _target_weights(self) -> int:
        """Those of its matrices that a token is multiplied by."""
        return matrix_weights(self.model, 1)

    @cached_property
    def _head_shapes(self) -> PyTree[jax.ShapeDtypeStruct]:
        return param_shapes(self.config.head, self.model)

    @cached_property
    def _drafter(self) -> TrainedDrafter:
        return trainable(self.config.head, self.model)

    @property
    def _pack(self) -> int:
        return self.config.train.pack_length or self._longest

    @property
    def _longest(self) -> int:
        return min(self.config.data.max_length, self.model.context)

    @property
    def _rows(self) -> int:
        """In distillation, for one part of the data axis."""
        copies_a_host = max(self.devices // self.hosts // self.shards, 1)
        return math.ceil(self.config.data.batch_size / copies_a_host)

    def _sequence_bytes(self, length: int) -> int:
        dtype = jnp.float32 if self.itemsize == FLOAT32 else jnp.bfloat16
        model = Transformer(self.model, Compute(Backend(), dtype, self.shards))
        pages = math.ceil(length / model.compute.backend.attention.page_size)
        return count_bytes(jax.eval_shape(lambda: model.new_pool(CacheShape(pages, pages, 1))))
