"""What a config says of quantised safetensors, and the refusal of every format that we lack."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import read_json
from specformer_jax.models.families.keys import Json, count

# Rows and inputs that share a scale.
Block = tuple[int, int]

WIDTHS = 4, 8
# Where older tools describe the format, and the method that each file implies.
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


@dataclass(frozen=True)
class Scheme:
    """Which modules are quantised, and to how many bits, only their own tensors say."""

    method: str
    # Of the narrowest codes.
    bits: int
    # All that the config names. A scale for each row or tensor needs none.
    blocks: tuple[Block, ...] = ()
    has_zero_points: bool = False
    # GPTQ's first version stores each zero point less one.
    has_lowered_zeros: bool = False
    # Tensors that a module cannot do without, though the format makes them optional.
    required: frozenset[str] = frozenset()

    @property
    def scale_bits(self) -> float:
        """For each weight, if scales and offsets are float32."""
        widest = max((inputs for _, inputs in self.blocks), default=0)
        return 32 * (1 + self.has_zero_points) / widest if widest else 0.0


def with_side_file(raw: Json, folder: Path) -> Json:
    """The contents of config.json, with the format that a file beside it describes."""
    for name, method in _SIDE_FILES.items():
        if not _settings(raw) and (folder / name).is_file():
            settings = read_json(folder / name)
            settings = {"quant_method": method, **settings, **settings.get("quantization", {})}
            return {**raw, "quantization_config": settings}
    return raw


def parse_scheme(raw: Json) -> Scheme | None:
    """Of the contents of config.json. None if its weights are not quantised."""
    if not (settings := _settings(raw)):
        return None
    method = str(settings.get("quant_method") or "").lower() or _unnamed_method(settings)
    if method not in _METHODS:
        _refuse(method)
    return _METHODS[method](settings)


def _settings(raw: Json) -> Json | None:
    keys = "quantization_config", "compression_config", "quantization"
    parts = raw, raw.get("text_config") or {}
    return next((part[key] for part in parts for key in keys if part.get(key)), None)


def _unnamed_method(settings: Json) -> str:
    if "quant_algo" in settings:
        return "modelopt"
    if "load_in_8bit" in settings or "load_in_4bit" in settings:
        return "bitsandbytes"
    return "MLX" if {"bits", "group_size"} <= settings.keys() else "an unnamed method"


def _fp8(settings: Json) -> Scheme:
    _require(settings, "FP8", fmt="e4m3", expert_dtype="fp8", weight_scale_semantics=None)
    block = settings.get("weight_block_size")
    return Scheme("fp8", 8, (_block(block),) if block else ())


def _modelopt(settings: Json) -> Scheme | None:
    if (algorithm := settings.get("quant_algo")) is None:  # Only the KV cache was calibrated.
        return None
    if algorithm == "FP8_PB_WO":
        size = count(settings, "group_size", 128)
        return Scheme("fp8", 8, ((size, size),))
    if algorithm not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        _refuse(f"ModelOpt's {algorithm}")
    return Scheme("fp8", 8)


def _awq(settings: Json) -> Scheme:
    _require(settings, "AWQ", bits=4, w_bit=4, zero_point=True)
    _require(settings, "AWQ", version="gemm", format="gemm", checkpoint_format="gemm")
    if settings.get("backend") == "llm-awq":
        _refuse("AWQ with backend llm-awq")
    size = settings.get("group_size", settings.get("q_group_size", 128))
    return Scheme("awq", 4, _groups(size), has_zero_points=True)


def _gptq(settings: Json) -> Scheme:
    _require(settings, "GPTQ", is_marlin_format=False, pack_dtype="int32")
    _require(settings, "GPTQ", rotation=None, adapter=None)
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if version not in ("gptq", "gptq_v2"):
        _refuse(f"GPTQ in the format {version}")

    def scheme_of(own: Json) -> Scheme:
        return Scheme(
            "gptq",
            _width(own["bits"], "GPTQ"),
            _groups(own.get("group_size")),
            has_zero_points=not own.get("sym", True),
            has_lowered_zeros=version == "gptq",
            required=frozenset(["g_idx"] if own.get("desc_act") else []),
        )

    # Some modules may have settings of their own.
    overrides: list[Json] = [{}, *(settings.get("dynamic") or {}).values()]
    return _of_all([scheme_of({**settings, **own}) for own in overrides])


def _compressed_tensors(settings: Json) -> Scheme | None:
    name = "compressed-tensors"
    if settings.get("transform_config"):
        _refuse(f"{name} with transforms")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _refuse(f"{name} with the sparsity {sparsity}")
    if settings.get("moe_sparsity_config"):
        _refuse(f"{name} with pruned experts")
    groups = (settings.get("config_groups") or {}).values()
    schemes = [
        _compressed_group(group["weights"], group.get("format") or settings.get("format", "dense"))
        for group in groups
        if group.get("weights")
    ]
    return _of_all(schemes) if schemes else None


def _compressed_group(weights: Json, layout: str) -> Scheme:
    name = "compressed-tensors"
    if layout not in ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"):
        _refuse(f"{name} in the format {layout}")
    bits, kind = _width(weights.get("num_bits", 8), name), weights.get("type", "int")
    if kind != "int" and (kind, bits) != ("float", 8):
        _refuse(f"{name} with {kind} weights of {bits} bits")
    if weights.get("strategy") not in (None, "tensor", "channel", "group", "block"):
        _refuse(f"{name} with the strategy {weights['strategy']}")
    shape, has_zero_points = weights.get("block_structure"), not weights.get("symmetric", True)
    is_reordered = weights.get("actorder") in ("group", "dynamic", True)
    needs = {"weight_zero_point": has_zero_points, "weight_g_idx": is_reordered}
    return Scheme(
        name,
        bits if layout == "pack-quantized" else 8,
        (_block(shape),) if shape else _groups(weights.get("group_size")),
        has_zero_points,
        required=frozenset(tensor for tensor, is_needed in needs.items() if is_needed),
    )


def _of_all(schemes: list[Scheme]) -> Scheme:
    """What holds of every module, whichever of them it has."""
    return replace(
        schemes[0],
        bits=min(scheme.bits for scheme in schemes),
        blocks=tuple(block for scheme in schemes for block in scheme.blocks),
        required=frozenset.intersection(*(scheme.required for scheme in schemes)),
    )


_METHODS: dict[str, Callable[[Json], Scheme | None]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
}


def _block(shape: list[int]) -> Block:
    if len(shape) != 2 or not all(type(size) is int and size > 0 for size in shape):
        raise ValueError(f"a block of scales is {shape!r}, not two positive whole numbers")
    return shape[0], shape[1]


def _groups(size: int | None) -> tuple[Block, ...]:
    return () if size is None or size == -1 else (_block([1, size]),)


def _width(bits: int, method: str) -> int:
    if bits not in WIDTHS:
        _refuse(f"{method} in {bits!r} bits")
    return bits


def _require(settings: Json, method: str, **values: object) -> None:
    """Each key must be unset or have that value."""
    for key, value in values.items():
        found = settings.get(key)
        if found is not None and str(found).lower() != str(value).lower():
            _refuse(f"{method} with {key} {found}")


def _refuse(name: str) -> NoReturn:
    raise SpecformerError(
        f"weights quantised by {name} are not supported. Choose the model's unquantised release, "
        "a GGUF file, or one in FP8, AWQ, or GPTQ or compressed-tensors of 4 or 8 bits."
    )
