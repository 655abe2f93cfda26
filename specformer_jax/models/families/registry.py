"""The table of families, and the refusal of all else."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import read_json
from specformer_jax.models.config import LayerSpec, ModelConfig
from specformer_jax.models.families import gemma, granite, llama, qwen3_5
from specformer_jax.models.families.keys import Json, count, positive
from specformer_jax.models.quantization.schemes import parse_scheme, with_side_file
from specformer_jax.models.rope import YarnScaling


class Family(NamedTuple):
    # Its classes in transformers begin so.
    name: str
    # The spec of the layer at an index.
    layer: Callable[[Json, int], LayerSpec]
    # A key of `NEUTRAL` that has a default here is one that the family implements.
    defaults: Json = MappingProxyType({})
    scales_embedding: bool = False
    # The context within which its arithmetic is ours, if that is not all of it.
    exact_context: Callable[[Json], int] | None = None


_GEMMA3 = Family("Gemma3", gemma.gemma3, gemma.DEFAULTS, scales_embedding=True)
_GEMMA4 = Family("Gemma4", gemma.gemma4, gemma.GEMMA4_DEFAULTS, scales_embedding=True)
_GEMMA4_UNIFIED = Family(
    "Gemma4Unified", gemma.gemma4_unified, gemma.UNIFIED_DEFAULTS, scales_embedding=True
)
_QWEN3_5 = Family("Qwen3_5", qwen3_5.qwen3_5, qwen3_5.DEFAULTS)
_QWEN3_5_MOE = Family("Qwen3_5Moe", qwen3_5.qwen3_5_moe, qwen3_5.MOE_DEFAULTS)
_MINISTRAL3 = Family(
    "Ministral3",
    llama.ministral3,
    {"sliding_window": None, "head_dim": 128, "rms_norm_eps": 1e-5},
    exact_context=llama.ministral3_context,
)
# By `model_type`. Of a multimodal checkpoint, the text model runs.
FAMILIES = {
    "llama": Family("Llama", llama.llama),
    "mistral": Family("Mistral", llama.mistral),
    "ministral": Family("Ministral", llama.mistral),
    "ministral3": _MINISTRAL3,
    "mixtral": Family("Mixtral", llama.mixtral, llama.MIXTRAL_DEFAULTS),
    "qwen2": Family("Qwen2", llama.qwen2),
    "qwen3": Family("Qwen3", llama.qwen3),
    "qwen3_moe": Family("Qwen3Moe", llama.qwen3_moe, llama.QWEN3_MOE_DEFAULTS),
    "smollm3": Family("SmolLM3", llama.smollm3, {"tie_word_embeddings": True}),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _GEMMA4_UNIFIED,
    "gemma4_unified_text": _GEMMA4_UNIFIED,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "granite": Family("Granite", granite.granite, granite.DEFAULTS),
    "granitemoe": Family("GraniteMoe", granite.granite_moe, granite.MOE_DEFAULTS),
}
_CAP = "final_logit_softcapping"
# Keys that change the arithmetic in some model, each with the value at which it does not.
NEUTRAL: dict[str, object] = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 0),
    **dict.fromkeys(["attn_logit_softcapping", _CAP, "clip_qkv"], 0),
    **dict.fromkeys(["embedding_multiplier", "residual_multiplier", "scale_emb"], 1),
    **dict.fromkeys(["logits_scaling", "logit_scale"], 1),
    **dict.fromkeys(["attention_multiplier", "scale_depth", "llama_4_scaling"], None),
    "attention_chunk_size": None,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "attn_output_gate": True,
    "per_layer_config": {},
}


def read_model_config(folder: Path) -> ModelConfig:
    path, generation = folder / "config.json", folder / "generation_config.json"
    raw = read_json(path)
    ends = read_json(generation).get("eos_token_id") if generation.exists() else None
    with explain_config_faults(path):
        raw = dict(with_side_file(raw, folder))
        return parse_model_config(raw if ends is None else {**raw, "eos_token_id": ends})


@contextlib.contextmanager
def explain_config_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except SpecformerError as error:
        raise SpecformerError(f"{path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise SpecformerError(f"{path}: {problem}. Restore the model's own config.") from None


def parse_model_config(raw: Json) -> ModelConfig:
    family, scheme = _family_of(raw), parse_scheme(raw)
    if raw["model_type"] == "mistral3":
        raw = {"tie_word_embeddings": True, **raw}
    if text := raw.get("text_config"):
        shared = ("eos_token_id", "tie_word_embeddings")
        raw = {**raw, **text, **{key: raw[key] for key in shared if raw.get(key) is not None}}
    raw = {**family.defaults, **raw}
    _refuse_other_arithmetic(raw, family)
    layers = tuple(family.layer(raw, index) for index in range(count(raw, "num_hidden_layers")))
    if "partial_rotary_factor" not in family.defaults and any(
        spec.rope.fraction not in (0, 1) and not spec.rope.is_proportional for spec in layers
    ):
        raise SpecformerError("partial_rotary_factor is not supported in this family. Remove it.")
    # Qwen's cards switch YaRN on, and leave the context as it was.
    stretched = [
        int(scaling.factor * scaling.original_context)
        for spec in layers
        if isinstance(scaling := spec.rope.scaling, YarnScaling)
    ]
    context = max([count(raw, "max_position_embeddings"), *stretched])
    ends = raw.get("eos_token_id")
    embedding_scale, logit_divisor = (
        positive(raw, key) if key in family.defaults else 1.0
        for key in ("embedding_multiplier", "logits_scaling")
    )
    return ModelConfig(
        vocab_size=count(raw, "vocab_size"),
        context=min(context, family.exact_context(raw)) if family.exact_context else context,
        layers=layers,
        tied=bool(raw.get("tie_word_embeddings")),
        end_tokens=tuple(map(int, [ends] if isinstance(ends, int) else ends or [])),
        embedding_scale=math.sqrt(layers[0].width) if family.scales_embedding else embedding_scale,
        logit_scale=1 / logit_divisor,
        logit_cap=positive(raw, _CAP) if raw.get(_CAP) else None,
        stored_in_bfloat16=(raw.get("dtype") or raw.get("torch_dtype")) in ("bfloat16", None),
        bits_per_weight=scheme.bits + scheme.scale_bits if scheme else None,
        has_plain_tables=scheme is not None,
        family=family.name,
    )


def _family_of(raw: Json) -> Family:
    kind, named = raw.get("model_type"), raw.get("architectures") or []
    if kind == "mistral3" and named in ([], ["Mistral3ForConditionalGeneration"]):
        # It puts a vision tower before a text model of any family.
        return _family_of({"model_type": raw["text_config"].get("model_type", "mistral")})
    if family := FAMILIES.get(str(kind)):
        classes = {f"{family.name}For{task}" for task in ("CausalLM", "ConditionalGeneration")}
        if family.layer is llama.mistral:  # transformers renames a Mistral that has layer_types.
            classes = {"MistralForCausalLM", "MinistralForCausalLM"}
        if not named or classes.intersection(named):
            return family
    supported = ", ".join(dict.fromkeys(family.name for family in FAMILIES.values()))
    raise SpecformerError(
        f"the architecture {named[0] if named else 'here'} (model_type {kind}) is not "
        f"supported. Choose a causal model of one of these families: {supported}."
    )


def _refuse_other_arithmetic(raw: Json, family: Family) -> None:
    for key, neutral in NEUTRAL.items():
        if key not in family.defaults and raw.get(key) not in (None, neutral):
            raise SpecformerError(
                f"{key} is {raw[key]!r}, which is not supported. Choose a model without it."
            )
