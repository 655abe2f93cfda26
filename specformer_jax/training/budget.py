"""A run's memory and time, worked out from its config before anything loads.

The memory is checked against the TPU compiler's own count: see docs/accelerators.md.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp

from specformer_jax.drafters.initial import param_shapes, trainable
from specformer_jax.engine.cache_size import CACHE_SHARE
from specformer_jax.errors import SpecformerError
from specformer_jax.models.chips import CHIPS, Chip
from specformer_jax.models.compute import Compute
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.files import fetch_model
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.memory import FLOAT32, count_bytes, matrix_itemsize, weight_bytes
from specformer_jax.models.mesh import DATA, MODEL, parse_mesh
from specformer_jax.models.transformer import Transformer
from specformer_jax.ops import Backend
from specformer_jax.training.config import TrainConfig

# Assumed, for the hours: the shares of a chip's peaks that are reached, and the corpus's tokens
# for each answer token.
ARITHMETIC_SHARE, BANDWIDTH_SHARE, TOKENS_AN_ANSWER_TOKEN = 0.35, 0.5, 1.3


class Estimate(NamedTuple):
    bytes_per_chip: int
    # None where the config does not say how large the corpus is.
    chip_hours: float | None


@dataclass(frozen=True)
class Budget:
    """Bytes are for one device. Parts are named by what would shrink them."""

    config: TrainConfig
    model: ModelConfig
    devices: int
    shards: int
    hosts: int
    # Of activations, and of the target model's matrices.
    itemsize: int
    matrix_itemsize: int

    @classmethod
    def on_chips(
        cls, config: TrainConfig, model: ModelConfig, chips: int, hosts: int = 1
    ) -> "Budget":
        axes = parse_mesh(config.mesh or {MODEL: 1})
        shards, itemsize = axes.get(MODEL, 1), jnp.dtype(config.dtype or "bfloat16").itemsize
        devices = shards * axes.get(DATA, max(chips // shards, 1))
        return cls(config, model, devices, shards, hosts, itemsize, itemsize)

    @classmethod
    def of(cls, config: TrainConfig, model: TargetModel) -> "Budget":
        sizes = model.compute.dtype.itemsize, matrix_itemsize(model.config, model.compute)
        layout = model.mesh.size, model.compute.shards, jax.process_count()
        return cls(config, model.config, *layout, *sizes)

    def distillation(self) -> dict[str, float]:
        cache = self._rows * self._slot_bytes(self._longest + Backend.prefill_chunk)
        return {**self._weights, "lower data.batch_size or data.max_length": cache / CACHE_SHARE}

    def training(self) -> dict[str, float]:
        model, head, train = self.model, self.config.head, self.config.train
        pack = train.pack_length or self._longest
        # Master weights and moments are spread. The working copy and the gradient's sum are not.
        moments = 1 if train.optimizer == "muon" else 2
        per_weight = FLOAT32 * (1 + moments) / self.devices + self.itemsize + FLOAT32
        lm_head = self._vocabulary * model.width * self.itemsize
        validation = self.config.data.validation_prompts * self._longest / pack
        packs = sum(math.ceil(n / self.devices) for n in (train.batch_size, validation))
        drafter = trainable(head, model, jnp.dtype(jnp.float32))
        aux_layers, spec = len(drafter.aux_layers), drafter.spec
        per_draft = 2 * FLOAT32 * self._vocabulary + 6 * self.itemsize * spec.mlp_width
        per_anchor = head.depth * per_draft + 2 * FLOAT32 * spec.heads * pack
        return {
            **self._weights,
            "make the head smaller (head.depth, head.vocabulary, or its widths)": (
                self._head_weights * per_weight + lm_head
            ),
            "lower train.batch_size, train.pack_length or data.validation_prompts": (
                (packs + self.shards) * pack * aux_layers * model.width * self.itemsize
            ),
            "lower train.slice_length": min(train.slice_length, pack) * per_anchor,
        }

    def check(self, free: float, *, distills: bool = True, trains: bool = True) -> None:
        phases = {"Distillation": self.distillation} if distills else {}
        for phase, parts_of in (phases | ({"Training": self.training} if trains else {})).items():
            parts = parts_of()
            if (needed := sum(parts.values())) > free:
                largest_first = sorted(parts, key=lambda cure: -parts[cure])
                cures = [f"{cure} ({parts[cure] / 1e9:.1f} GB)" for cure in largest_first]
                raise SpecformerError(
                    f"{phase} needs about {needed / 1e9:.1f} GB a device, and there is "
                    f"{free / 1e9:.1f} GB. By the memory that each takes now: {'; '.join(cures)}."
                )

    def estimate(self, chip: Chip) -> Estimate:
        peak = max(sum(parts.values()) for parts in (self.distillation(), self.training()))
        if (answers := self.config.data.answer_tokens) is None:
            return Estimate(int(peak), None)
        seconds = self._distilling_seconds(chip, answers) + self._training_seconds(chip, answers)
        return Estimate(int(peak), seconds / 3600)

    def _distilling_seconds(self, chip: Chip, answers: int) -> float:
        """A step reads the weights and a cache that is half full, or is bound by arithmetic."""
        moved = self._base_weights * self.matrix_itemsize / self.shards
        moved += self._rows * self._slot_bytes(self._longest // 2)
        flops = 2 * self._base_weights * self._rows * TOKENS_AN_ANSWER_TOKEN / self.shards
        step = max(
            moved / (chip.bytes_per_second * BANDWIDTH_SHARE),
            flops / (chip.flops_per_second * ARITHMETIC_SHARE),
        )
        return answers / self._rows * step * self.shards

    def _training_seconds(self, chip: Chip, answers: int) -> float:
        """As if every weight of the head served every draft position, which is the most."""
        train, corpus = self.config.train, answers * TOKENS_AN_ANSWER_TOKEN
        a_step = train.batch_size * (train.pack_length or self._longest)
        tokens = corpus * train.epochs if train.steps is None else train.steps * a_step
        a_draft = 6 * self._head_weights + 4 * self._vocabulary * self.model.width
        flops = 2 * self._base_weights + self.config.head.depth * a_draft / TOKENS_AN_ANSWER_TOKEN
        return tokens * flops / (chip.flops_per_second * ARITHMETIC_SHARE)

    @property
    def _weights(self) -> dict[str, float]:
        size = weight_bytes(self.model, self.shards, self.matrix_itemsize)
        return {"raise the model axis of mesh, or use larger devices": size}

    @property
    def _base_weights(self) -> int:
        """Of its matrices."""
        return weight_bytes(self.model, 1, 1) - weight_bytes(self.model, 1, 0)

    @cached_property
    def _head_weights(self) -> int:
        return sum(x.size for x in jax.tree.leaves(param_shapes(self.config.head, self.model)))

    @property
    def _vocabulary(self) -> int:
        return min(self.config.head.vocabulary or self.model.vocab_size, self.model.vocab_size)

    @property
    def _longest(self) -> int:
        return min(self.config.data.max_length, self.model.context)

    @property
    def _rows(self) -> int:
        """In distillation, for one part of the data axis."""
        copies_a_host = max(self.devices // self.hosts // self.shards, 1)
        return math.ceil(self.config.data.batch_size / copies_a_host)

    def _slot_bytes(self, length: int) -> int:
        dtype = jnp.float32 if self.itemsize == FLOAT32 else jnp.bfloat16
        model = Transformer(self.model, Compute(Backend(), dtype, self.shards))
        return count_bytes(jax.eval_shape(lambda: model.new_caches(1, length)))


def estimate(
    config: TrainConfig, chip: str, chips: int, hosts: int = 1, model: ModelConfig | None = None
) -> Estimate:
    """For `chips` of a kind in `CHIPS`. A run that would not fit them is refused."""
    model = model or fetch_model(config.model, config.revision, weights=False).config
    budget = Budget.on_chips(config, model, chips, hosts)
    budget.check(CHIPS[chip].usable_bytes)
    return budget.estimate(CHIPS[chip])
