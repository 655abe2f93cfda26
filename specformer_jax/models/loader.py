"""A target model, from its name to its weights on the devices."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PyTree

from specformer_jax.errors import SpecformerError
from specformer_jax.files.hub import fetch_folder
from specformer_jax.models.checkpoint import Checkpoint, SafetensorsCheckpoint
from specformer_jax.models.compute import Compute
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.families.registry import read_model_config
from specformer_jax.models.memory import check_weights_fit
from specformer_jax.models.mesh import MODEL, MeshShape, make_mesh
from specformer_jax.models.transformer import Transformer
from specformer_jax.models.weights import LM_HEAD, load_weights, weight_table
from specformer_jax.ops import select_backend

DTYPES = ("float32", "bfloat16")
ROWS_A_READ = 16_384


@dataclass(frozen=True)
class TargetModel:
    """PromptSeed one is quick. Its weights are read when `params` is first used."""

    name: str
    config: ModelConfig
    checkpoint: Checkpoint
    mesh: Mesh
    compute: Compute
    # Where its tokenizer is, if it has one.
    folder: Path

    @classmethod
    def open(
        cls,
        name: str,
        dtype: str | None = None,
        mesh: MeshShape | None = None,
        devices: Sequence[jax.Device] | None = None,
    ) -> "TargetModel":
        # The config comes first, so that an unsupported model is refused before its download.
        config = read_model_config(fetch_folder(name, what="model", weights=False))
        placed = make_mesh(mesh, config, devices)
        compute = choose_compute(config, placed, dtype)
        check_weights_fit(name, config, compute, placed)
        folder = fetch_folder(name, what="model")
        checkpoint = SafetensorsCheckpoint(folder)
        if config.tied and LM_HEAD in checkpoint:  # transformers too prefers a stored LM head.
            config = replace(config, tied=False)
        name = str(Path(name).resolve()) if Path(name).is_dir() else name
        return cls(name, config, checkpoint, placed, compute, folder)

    @cached_property
    def params(self) -> PyTree[Array]:
        return load_weights(self.checkpoint, self.config, self.compute, self.mesh)

    @property
    def module(self) -> Transformer:
        return Transformer(self.config, self.compute)

    @cached_property
    def fingerprint(self) -> str:
        """Tells fine-tunes of one architecture apart, whatever their name, folder or sharding."""
        digest = hashlib.sha256()
        kernels = [weight for weight in weight_table(self.config) if weight.is_kernel]
        for weight in (*kernels[:4], *kernels[-5:]):
            for name, shape in weight.tensors.items():
                sample = self.checkpoint.read(name, shape, (slice(0, 2),))
                # Rounded, so that a copy saved in a wider type is the same model.
                digest.update(repr(shape).encode() + sample.astype(jnp.bfloat16).tobytes())
        return digest.hexdigest()[:32]

    def lm_head_rows(self, tokens: Int[np.ndarray, " count"]) -> Float[np.ndarray, "count width"]:
        """`tokens` rise. The matrix is read a block at a time, and never held whole."""
        [(name, shape)] = weight_table(self.config)[-1].tensors.items()
        rows = []
        for block in np.split(tokens, np.flatnonzero(np.diff(tokens // ROWS_A_READ)) + 1):
            span = slice(int(block[0]), int(block[-1]) + 1)
            rows.append(self.checkpoint.read(name, shape, (span,))[block - span.start])
        return np.concatenate(rows)

    def describe_devices(self) -> str:
        data, model = self.mesh.devices.shape
        kind = self.mesh.devices.flat[0].device_kind
        devices = (
            kind if self.mesh.size == 1 else f"{data * model} x {kind} (data={data},model={model})"
        )
        return f"{devices}, {jnp.dtype(self.compute.precision).name}, {self.compute.backend.name}"


def choose_compute(config: ModelConfig, mesh: Mesh, dtype: str | None = None) -> Compute:
    """float32 on a CPU and bfloat16 elsewhere, unless `dtype` says otherwise."""
    if dtype is None:
        dtype = "float32" if mesh.devices.flat[0].platform == "cpu" else "bfloat16"
    if dtype not in DTYPES:
        raise SpecformerError(f"The dtype {dtype!r} is not supported. Use {' or '.join(DTYPES)}.")
    return Compute(
        select_backend(mesh, dtype, config.layers[0].head_dim), jnp.dtype(dtype), mesh.shape[MODEL]
    )
