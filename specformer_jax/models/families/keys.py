"""Keys of `config.json` that all families spell alike."""

from collections.abc import Mapping
from typing import Any

from specformer_jax.errors import SpecformerError
from specformer_jax.models.rope import Llama3Scaling, Rope

Json = Mapping[str, Any]


def count(raw: Json, key: str, default: int | None = None) -> int:
    value = raw[key] if default is None else raw.get(key) or default
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} is {value!r}, not a positive whole number")
    return value


def read_rope(raw: Json) -> Rope:
    """transformers 5 writes `rope_parameters`; 4 wrote `rope_theta` beside `rope_scaling`."""
    rope = {**raw, **(raw.get("rope_scaling") or raw.get("rope_parameters") or {})}
    theta = float(rope.get("rope_theta") or 10_000)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if (rope.get("partial_rotary_factor") or 1) != 1:
        kind = "partial_rotary_factor"
    if kind == "default":
        return Rope(theta)
    if kind != "llama3":
        raise SpecformerError(
            f"the RoPE type {kind} is not supported. Choose a model with default or llama3 RoPE."
        )
    factors = (float(rope[key]) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    factor, low, high = factors
    context = count(raw, "max_position_embeddings")
    original = count(rope, "original_max_position_embeddings", context)
    return Rope(theta, Llama3Scaling(factor, low, high, original))
