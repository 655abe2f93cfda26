"""The table of families, and the refusal of all else."""

from collections.abc import Callable
from pathlib import Path

from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import read_json
from specformer_jax.models.config import LayerSpec, ModelConfig
from specformer_jax.models.families import llama
from specformer_jax.models.families.keys import Json, count

# For each `model_type`: the class that it must name, and the spec of its layer at an index.
FAMILIES: dict[str, tuple[str, Callable[[Json, int], LayerSpec]]] = {
    "llama": ("LlamaForCausalLM", llama.llama),
    "qwen2": ("Qwen2ForCausalLM", llama.qwen2),
    "qwen3": ("Qwen3ForCausalLM", llama.qwen3),
}


def read_model_config(folder: Path) -> ModelConfig:
    path, generation = folder / "config.json", folder / "generation_config.json"
    raw = read_json(path)
    ends = read_json(generation).get("eos_token_id") if generation.exists() else None
    try:
        return _parse(raw, raw.get("eos_token_id") if ends is None else ends)
    except SpecformerError as error:
        raise SpecformerError(f"{path}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise SpecformerError(f"{path}: {problem}. Restore the model's own config.") from None


def _parse(raw: Json, ends: int | list[int] | None) -> ModelConfig:
    _refuse_unsupported(raw)
    _, layer = FAMILIES[raw["model_type"]]
    return ModelConfig(
        vocab_size=count(raw, "vocab_size"),
        context=count(raw, "max_position_embeddings"),
        layers=tuple(layer(raw, index) for index in range(count(raw, "num_hidden_layers"))),
        tied=bool(raw.get("tie_word_embeddings")),
        end_tokens=tuple(map(int, [ends] if isinstance(ends, int) else ends or [])),
    )


def _refuse_unsupported(raw: Json) -> None:
    family = raw.get("model_type")
    named = raw.get("architectures") or []
    if family not in FAMILIES or (named and FAMILIES[family][0] not in named):
        supported = ", ".join(name for name, _ in FAMILIES.values())
        raise SpecformerError(
            f"the architecture {named[0] if named else 'here'} (model_type {family}) is not "
            f"supported. Choose a model of one of these: {supported}."
        )
    if quantisation := raw.get("quantization_config") or raw.get("quantization"):
        raise SpecformerError(
            f"quantised weights ({quantisation.get('quant_method', 'quantization')}) are not "
            "supported. Choose the model's unquantised release."
        )
    if (activation := raw.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise SpecformerError(
            f"hidden_act {activation} is not supported. Choose a model with silu."
        )
    if _uses_sliding_window(raw):
        raise SpecformerError(
            "sliding window attention is not supported. Choose a model with full attention."
        )


def _uses_sliding_window(raw: Json) -> bool:
    if raw.get("layer_types"):
        return any(kind != "full_attention" for kind in raw["layer_types"])
    switched_on = raw.get("use_sliding_window", raw["model_type"] == "llama")
    first_layer = raw.get("max_window_layers", 0)
    return (
        bool(switched_on and raw.get("sliding_window")) and first_layer < raw["num_hidden_layers"]
    )
