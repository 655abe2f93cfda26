"""What tells models apart, whatever their name, folder or sharding."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np

from specformer_jax.models.checkpoint import Checkpoint, StoredCheckpoint
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.lora import AdaptedCheckpoint
from specformer_jax.models.quantization.rounding import RoundedCheckpoint
from specformer_jax.models.weights import weight_table

# Version 1 had no prefix.
_PREFIX = "2-"


@dataclass(frozen=True)
class Fingerprint:
    """Each version is computed when it is first asked for."""

    checkpoint: Checkpoint
    config: ModelConfig

    @cached_property
    def current(self) -> str:
        """Of the config and of every weight."""
        checkpoint, config = self.checkpoint, self.config
        if isinstance(checkpoint, RoundedCheckpoint):
            return f"{self.unrounded.current}-{checkpoint.quantization}"
        if isinstance(checkpoint, AdaptedCheckpoint):
            base = Fingerprint(checkpoint.base, checkpoint.base_config).current
            return _PREFIX + _with_adapter(base, checkpoint)
        sizes = config.vocab_size, config.context, config.embedding_scale
        described = [*sizes, sorted(config.end_tokens), config.layers]
        if config.logit_scale != 1 or config.logit_cap:
            described += [config.logit_scale, config.logit_cap]
        digest = hashlib.sha256(json.dumps(described, default=_set_fields, sort_keys=True).encode())
        if isinstance(checkpoint, StoredCheckpoint):  # Random weights follow from the config.
            for sums in _sums(checkpoint, config):
                digest.update(sums)
        return _PREFIX + digest.hexdigest()[:32]

    @cached_property
    def unrounded(self) -> "Fingerprint":
        """Of the model as it is stored, whatever it is rounded to as it loads."""
        if isinstance(self.checkpoint, RoundedCheckpoint):
            return Fingerprint(self.checkpoint.base, self.config)
        return self

    @cached_property
    def version_1(self) -> str:
        """Of two rows of the first and last layers' matrices. Stored records still hold it."""
        checkpoint = self.checkpoint
        if isinstance(checkpoint, AdaptedCheckpoint):
            base = Fingerprint(checkpoint.base, checkpoint.base_config).version_1
            return _with_adapter(base, checkpoint)
        digest = hashlib.sha256()
        kernels = [weight for weight in weight_table(self.config) if weight.is_kernel]
        for weight in (*kernels[:4], *kernels[-5:]):
            for name, shape in weight.tensors.items():
                sample = checkpoint.read(name, shape, (slice(0, 2),))
                digest.update(repr(shape).encode() + sample.astype(jnp.bfloat16).tobytes())
        return digest.hexdigest()[:32]

    def matches(self, stored: object) -> bool:
        if not (stored and isinstance(stored, str)):
            return False
        return stored == (self.current if stored.startswith(_PREFIX) else self.version_1)

    def why_answers_differ(self, stored: str) -> str | None:
        """Releases that stored version 1 merged an adapter into its base."""
        if stored.startswith(_PREFIX) or not isinstance(self.checkpoint, AdaptedCheckpoint):
            return None
        if self.checkpoint.differs_if_merged():
            return (
                "it was begun with the adapter merged into the base's weights, which changed its "
                "effect, and the adapter now applies as it was trained"
            )
        return None


def quantization_in(fingerprint: str) -> str | None:
    """What the model of a stored fingerprint was rounded to as it loaded."""
    return fingerprint.removeprefix(_PREFIX).partition("-")[2] or None


def _sums(checkpoint: StoredCheckpoint, config: ModelConfig) -> Iterator[bytes]:
    if stored := checkpoint.digest():
        yield stored
        return
    for weight in weight_table(config):
        for name, shape in weight.tensors.items():
            yield _row_sums(checkpoint.read(name, shape, (slice(None),)))


def _row_sums(tensor: np.ndarray) -> bytes:
    """Of the bits as float32, so that a wider copy is the same model. Hashing all would be slow."""
    rows = tensor.reshape(len(tensor), -1)
    if rows.dtype == jnp.bfloat16:
        sums = rows.view(np.uint16).sum(axis=1, dtype=np.uint32).astype(np.uint64) << 16
    else:
        sums = rows.astype(np.float32, copy=False).view(np.uint32).sum(axis=1, dtype=np.uint64)
    return sums.astype("<u8").tobytes()


def _set_fields(spec: object) -> dict[str, object]:
    """Without the fields at their defaults, so that a new one changes no stored fingerprint."""
    assert is_dataclass(spec)
    values = ((field, getattr(spec, field.name)) for field in fields(spec))
    return {field.name: value for field, value in values if value != field.default}


def _with_adapter(base: str, checkpoint: AdaptedCheckpoint) -> str:
    return hashlib.sha256(base.encode() + checkpoint.adapter_digest()).hexdigest()[:32]
