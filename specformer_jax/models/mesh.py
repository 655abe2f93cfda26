"""The data x model device mesh."""

import math
import re
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from specformer_jax.errors import SpecformerError
from specformer_jax.models.config import LayerSpec, ModelConfig

DATA, MODEL = "data", "model"

MeshShape = str | Mapping[str, int]


def parse_mesh(shape: MeshShape) -> dict[str, int]:
    """Reads `data=2,model=3`. Either axis may be left out."""
    text = shape if isinstance(shape, str) else ",".join(f"{k}={v}" for k, v in shape.items())
    parts = [re.fullmatch(r"\s*(data|model)\s*=\s*([1-9]\d{0,5})\s*", p) for p in text.split(",")]
    sizes = {part[1]: int(part[2]) for part in parts if part}
    if len(sizes) != len(parts):
        raise SpecformerError(f"Cannot read the mesh {text!r}. Write it like data=2,model=4.")
    return sizes


def make_mesh(
    shape: MeshShape | None, config: ModelConfig, devices: Sequence[jax.Device] | None = None
) -> Mesh:
    """One device if `shape` is None. A data axis that is left out takes the remaining devices."""
    devices = jax.local_devices() if devices is None else devices
    sizes = {DATA: 1} if shape is None else parse_mesh(shape)
    model = sizes.get(MODEL, 1)
    data = sizes.get(DATA, max(len(devices) // model, 1))
    fitting = [n for n in model_axes(config) if n <= len(devices)]
    if data * model > len(devices) or model not in fitting:
        spec = config.layers[0]
        cause = (
            f"needs {data * model} devices, and there are {len(devices)}"
            if data * model > len(devices)
            else f"cannot split this model's {spec.kv_heads} key-value heads and its MLP of "
            f"width {_mlp_unit(spec)} into {model} equal parts"
        )
        choices = " or ".join(f"data={len(devices) // n},model={n}" for n in fitting)
        raise SpecformerError(f"The mesh data={data},model={model} {cause}. Use {choices}.")
    return Mesh(np.array(devices[: data * model]).reshape(data, model), (DATA, MODEL))


def model_axes(config: ModelConfig) -> list[int]:
    """The numbers of equal parts that the model splits into."""
    heads = (s.delta_net.key_heads if s.delta_net else s.kv_heads for s in config.layers)
    most = math.gcd(*heads, *map(_mlp_unit, config.layers))
    return [n for n in range(1, most + 1) if most % n == 0]


def _mlp_unit(spec: LayerSpec) -> int:
    """The width that a model axis must divide. It splits every expert."""
    return math.gcd(spec.mlp_width, spec.experts.width if spec.experts else 0)
