"""A checkpoint with a LoRA merged in as it is read, rounded as peft's `merge_and_unload` rounds."""

import hashlib
import json
import re
from collections import defaultdict
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np
from jaxtyping import Float

from specformer_jax.errors import SpecformerError
from specformer_jax.files.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_weights_fault
from specformer_jax.files.storage import explain_failure
from specformer_jax.models.adapter import MERGE_IT, LoraConfig
from specformer_jax.models.checkpoint import (
    EMBEDDING,
    LM_HEAD,
    SafetensorsCheckpoint,
    Shape,
    fit_config,
)
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.weights import weight_table

# Rows that are merged at once. The same blocks on any mesh give the same rounding.
BLOCK = 1024
_EMBED = EMBEDDING.removesuffix(".weight")
_TABLES = _EMBED, LM_HEAD.removesuffix(".weight")
# A stored name is a module, then what peft's wrappers call the tensor.
_KEY = re.compile(
    r"base_model\.model\.(.+?)\."
    r"((?:lora_|base_layer\.|token_adapter\.|original_module\.|modules_to_save\.).+|weight|bias)"
)
# What a wrapper calls the weights of the module inside it.
_WRAPPED = ("base_layer.", "token_adapter.base_layer.", "original_module.")


@dataclass(frozen=True)
class _LowRank:
    """W += scale * B A, by the factors' stored names. An embedding's factors are transposed."""

    a: str
    b: str
    scale: float
    is_embedding: bool


@dataclass(frozen=True)
class _BiasUpdate:
    bias: str
    scale: float


@dataclass(frozen=True)
class _TrainedTokens:
    rows: str
    tokens: list[int]


_Update = _LowRank | _BiasUpdate | _TrainedTokens


class Lora:
    """An adapter's tensors, sorted by the weight that each replaces or updates."""

    def __init__(self, name: str, folder: Path, settings: LoraConfig, base: ModelConfig) -> None:
        self.name, self.settings, self.path = name, settings, folder / ADAPTER_WEIGHTS
        with explain_failure("read", self.path):
            if fault := find_weights_fault(self.path):
                raise SpecformerError(f"{self.path} {fault}. Download or copy it again.")
        self.tensors = SafetensorsCheckpoint(folder, [self.path])
        # The stored name of each weight that was saved whole, and of each trained copy.
        self.saved: dict[str, str] = {}
        self.copies: dict[str, str] = {}
        self.updates: dict[str, list[_Update]] = defaultdict(list)

        modules: dict[str, dict[str, str]] = defaultdict(dict)
        for key in sorted(self.tensors.shapes):
            if (match := _KEY.fullmatch(key)) is None:
                self._refuse_tensor(key)
            modules[match[1]][match[2]] = key
        if not modules:
            raise SpecformerError(f"{self.path} holds no tensors. Save the adapter again.")
        # A tokenizer that gained tokens made the saved tables taller.
        tables = (key for table in _TABLES for key in _whole(modules.get(table, {}), "weight"))
        heights = (rows for key in tables for rows in self.tensors.shapes[key][:1])
        self.vocab_size = next(heights, base.vocab_size)
        self._shapes = _shapes(replace(base, vocab_size=self.vocab_size, tied=False))
        for module, keys in modules.items():
            self._sort(module, keys)

    def _sort(self, module: str, keys: dict[str, str]) -> None:
        weight, bias = f"{module}.weight", f"{module}.bias"
        left = set(keys.values())
        # The config's patterns know a multimodal model's modules with their `language_model.`.
        peft_name = _KEY.sub(r"\1", self.tensors.stored_name(min(left)))

        def take(key: str | None, shape: Shape) -> str:
            if key is None:
                self.refuse_misfit(f"one of the two factors of {module} is missing")
            if (found := self.tensors.shapes[key]) != shape:
                self.refuse_misfit(f"{key} has the shape {list(found)}, not {list(shape)}")
            left.remove(key)
            return key

        if weight not in self._shapes:
            self.refuse_misfit(f"it has no module {module}")
        for name, kind in ((weight, "weight"), (bias, "bias")):
            for key in _whole(keys, kind) if name in self._shapes else ():
                is_wrapped = any(keys.get(wrapper + kind) == key for wrapper in _WRAPPED)
                is_copy = self.settings.saves(peft_name) and not is_wrapped
                (self.copies if is_copy else self.saved)[name] = take(key, self._shapes[name])
        shape, rank = self._shapes[weight], self.settings.rank(peft_name)
        scale, is_embedding = self.settings.scale(peft_name), module == _EMBED
        factor = "lora_embedding_{}" if is_embedding else "lora_{}.weight"
        a, b = (keys.get(factor.format(side)) for side in "AB")
        if (a or b) and len(shape) == 2:
            outputs, inputs = shape[::-1] if is_embedding else shape
            a, b = take(a, (rank, inputs)), take(b, (outputs, rank))
            self.updates[weight].append(_LowRank(a, b, scale, is_embedding))
        if "lora_B.bias" in keys and bias in self._shapes:
            self.updates[bias].append(_BiasUpdate(take(keys["lora_B.bias"], shape[:1]), scale))
        if rows := keys.get("token_adapter.trainable_tokens_delta"):
            tokens = self.settings.trained_tokens(peft_name)
            if not all(0 <= token < shape[0] for token in tokens):
                self.refuse_misfit(f"it has only {shape[0]} tokens for trainable_token_indices")
            rows = take(rows, (len(tokens), *shape[1:]))
            self.updates[weight].append(_TrainedTokens(rows, tokens))
        if left:
            self._refuse_tensor(min(left))

    def refuse_misfit(self, reason: str) -> NoReturn:
        raise SpecformerError(
            f"The adapter {self.name} does not fit its base model: {reason}. Check that its "
            f"{ADAPTER_CONFIG} is its own, and names the model that it was trained on."
        )

    def _refuse_tensor(self, key: str) -> NoReturn:
        raise SpecformerError(
            f"The adapter {self.name} holds {key}, which is no part of a plain LoRA of this "
            f"model. {MERGE_IT}"
        )

    def apply(self, update: _Update, block: np.ndarray, rows: slice) -> None:
        """Updates `block`, which is those rows of a weight, in its own type."""
        match update:
            case _LowRank(a, b, scale, is_embedding=False):
                delta = self._read(b, rows) @ self._read(a) * np.float32(scale)
                block[:] = block.astype(np.float32) + delta
            case _LowRank(a, b, scale):
                delta = (self._read(b) @ self._read(a, slice(None), rows)).T * np.float32(scale)
                # peft rounds an embedding's update before it adds it, and a linear layer's after.
                block += delta.astype(block.dtype)
            case _BiasUpdate(bias, scale):
                block[:] = block.astype(np.float32) + self._read(bias, rows) * np.float32(scale)
            case _TrainedTokens(values, tokens):
                places = np.array(tokens, int) - rows.start
                inside = (places >= 0) & (places < len(block))
                block[places[inside]] = self._read(values)[inside]

    def _read(self, key: str, *part: slice) -> Float[np.ndarray, "..."]:
        values = self.tensors.read(key, self.tensors.shapes[key], part or (slice(None),))
        if not np.isfinite(values := values.astype(np.float32)).all():
            raise SpecformerError(
                f"The adapter {self.name} has NaN or infinite values in {key}: its training "
                "diverged. Use an earlier checkpoint of it."
            )
        return values


class MergedCheckpoint:
    """Nothing is merged until it is read, so no more is in memory than the part asked for."""

    def __init__(self, base: SafetensorsCheckpoint, config: ModelConfig, lora: Lora) -> None:
        """`config` is the base model's, as its config.json has it."""
        self.base, self.base_config, self._lora = base, fit_config(config, base), lora
        self._stored, self._updates = dict(lora.saved), dict(lora.updates)
        self._base_names: dict[str, str] = {}
        tied = config.tied and self._share_tables()
        self._stored |= lora.copies
        if tied and (copied := lora.copies.keys() & {EMBEDDING, LM_HEAD}):
            # A trained copy unties the tables, unless peft was told to tie both to one copy.
            tied = lora.settings.ensure_weight_tying and EMBEDDING in copied
            self._updates = {k: v for k, v in self._updates.items() if k not in copied}
        self.config = replace(self.base_config, vocab_size=lora.vocab_size, tied=tied)
        if lora.vocab_size != config.vocab_size and {EMBEDDING, LM_HEAD} - self._stored.keys():
            lora.refuse_misfit(
                f"it has {config.vocab_size} tokens and the adapter {lora.vocab_size}, but the "
                "adapter holds only one of embed_tokens and lm_head"
            )

    def _share_tables(self) -> bool:
        """Tied tables are one tensor to peft, so what it does to either it does to both."""
        if LM_HEAD in self.base:  # transformers ties a stored LM head only if it is the same.
            shape = self.base_config.vocab_size, self.base_config.width
            for start in range(0, shape[0], BLOCK):
                rows = (slice(start, min(start + BLOCK, shape[0])),)
                tables = [self.base.read(name, shape, rows) for name in (EMBEDDING, LM_HEAD)]
                if tables[0].tobytes() != tables[1].tobytes():
                    return False
        self._base_names[LM_HEAD] = EMBEDDING
        updates = [*self._updates.get(EMBEDDING, ()), *self._updates.get(LM_HEAD, ())]
        self._updates |= {EMBEDDING: updates, LM_HEAD: updates}
        if saved := self._stored.get(LM_HEAD) or self._stored.get(EMBEDDING):
            self._stored |= {EMBEDDING: saved, LM_HEAD: saved}
        return True

    def __contains__(self, name: str) -> bool:
        return name in self.base

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> np.ndarray:
        if not (updates := self._updates.get(name)):
            return self._unmerged(name, shape, part)
        start, stop, _ = part[0].indices(shape[0])
        if start >= stop:
            return self._unmerged(name, shape, part)
        pieces = []
        for first in range(start - start % BLOCK, stop, BLOCK):
            rows = slice(first, min(first + BLOCK, shape[0]))
            block = self._unmerged(name, shape, (rows,)).copy()
            for update in updates:
                self._lora.apply(update, block, rows)
            pieces.append(block[(slice(max(start - first, 0), stop - first), *part[1:])].copy())
        return np.concatenate(pieces)

    def _unmerged(self, name: str, shape: Shape, part: tuple[slice, ...]) -> np.ndarray:
        base_name = self._base_names.get(name, name)
        if name not in self._stored:
            return self.base.read(base_name, shape, part)
        corner = tuple(slice(0, 1) for _ in shape)
        dtype = self.base.read(base_name, self.base.shapes.get(base_name, shape), corner).dtype
        return self._lora.tensors.read(self._stored[name], shape, part).astype(dtype)

    def adapter_digest(self) -> bytes:
        """Of the adapter's tensors and what is done with them, but not of where its base is."""
        with explain_failure("read", self._lora.path), self._lora.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        updates = {name: [astuple(u) for u in some] for name, some in self._updates.items() if some}
        digest.update(
            json.dumps([self._stored, updates, self.config.tied], sort_keys=True).encode()
        )
        return digest.digest()


def _whole(keys: dict[str, str], kind: str) -> list[str]:
    """The stored names of a module's own "weight" or "bias"."""
    prefixes = (*_WRAPPED, "modules_to_save.", "")
    return [keys[prefix + kind] for prefix in prefixes if prefix + kind in keys]


def _shapes(config: ModelConfig) -> dict[str, Shape]:
    return {
        name: shape for weight in weight_table(config) for name, shape in weight.tensors.items()
    }
