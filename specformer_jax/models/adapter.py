"""A PEFT adapter's folder: what its config says, and the refusal of all but plain LoRA."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn, Self

import pydantic

from specformer_jax.errors import SpecformerError
from specformer_jax.files.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from specformer_jax.files.storage import read_json

MERGE_IT = "Merge it with peft's merge_and_unload, and give the saved model."
_TRAIN_A_LORA = "It cannot be merged into weights: train a LoRA instead."
# Keys that make a LoRA something else than W + scale * B A: the method's name, and what to do.
_VARIANTS = {
    "use_dora": ("DoRA", MERGE_IT),
    "use_qalora": ("QA-LoRA", MERGE_IT),
    "use_bdlora": ("BD-LoRA", MERGE_IT),
    "kasa_config": ("KaSA", MERGE_IT),
    "monteclora_config": ("MonteCLoRA", MERGE_IT),
    "layer_replication": ("layer replication", MERGE_IT),
    "target_parameters": ("LoRA on bare parameters", MERGE_IT),
    "alora_invocation_tokens": ("activated LoRA", _TRAIN_A_LORA),
    "arrow_config": ("Arrow routing", _TRAIN_A_LORA),
}
# The others, such as PiSSA, OLoRA and LoftQ, rewrite the base weights each time they load.
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_PROMPT_METHODS = ("PREFIX_TUNING", "PROMPT_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING")


class LoraConfig(pydantic.BaseModel):
    """The keys of peft's `LoraConfig` that decide the model, with its defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: pydantic.PositiveInt = 8
    lora_alpha: pydantic.FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, pydantic.PositiveInt] = {}
    alpha_pattern: dict[str, pydantic.FiniteFloat] = {}
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, name: str, folder: Path, files: Collection[str]) -> Self:
        """It needs no weights, so that a refusal comes before their download."""
        path = folder / ADAPTER_CONFIG
        raw = {key: value for key, value in read_json(path).items() if value is not None}
        _refuse_unsupported(name, raw)
        if ADAPTER_WEIGHTS not in files:
            raise SpecformerError(
                f"The adapter {name} has no {ADAPTER_WEIGHTS}, and pickled weights "
                "(adapter_model.bin) are never loaded. Save it again with peft's save_pretrained."
            )
        try:
            config = cls.model_validate(raw)
            for pattern in (*config.rank_pattern, *config.alpha_pattern):
                _matches(pattern, "")
        except pydantic.ValidationError as error:
            problem = f"{error.errors()[0]['loc'][0]} is wrong ({error.errors()[0]['msg']})"
        except re.error as error:
            problem = f"{pattern!r} is not a regular expression ({error.msg})"
        else:
            return config
        raise SpecformerError(f"{path}: {problem}. Restore the adapter's own config.")

    def rank(self, module: str) -> int:
        return next((r for key, r in self.rank_pattern.items() if _matches(key, module)), self.r)

    def scale(self, module: str) -> float:
        alphas = (alpha for key, alpha in self.alpha_pattern.items() if _matches(key, module))
        rank = self.rank(module)
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def saves(self, module: str) -> bool:
        """Whether the adapter trained a copy of the whole module."""
        return any(f".{module}".endswith(f".{name}") for name in self.modules_to_save)

    def trained_tokens(self, module: str) -> list[int]:
        if isinstance(tokens := self.trainable_token_indices, list):
            return tokens
        return next((rows for name, rows in tokens.items() if module.endswith(name)), [])


def _matches(pattern: str, module: str) -> bool:
    """A pattern stands for the end of a module's dotted name."""
    return re.match(rf"(.*\.)?({pattern})$", module) is not None


def _refuse_unsupported(name: str, raw: dict[str, Any]) -> None:
    def refuse(kind: str, advice: str) -> NoReturn:
        raise SpecformerError(f"The adapter {name} {kind}, which is not supported. {advice}")

    if (method := raw.get("peft_type")) is None:
        refuse(f"has no peft_type in its {ADAPTER_CONFIG}", "Give a LoRA that peft saved.")
    if method != "LORA":
        refuse(f"is of the type {method}", _TRAIN_A_LORA if method in _PROMPT_METHODS else MERGE_IT)
    if (task := raw.get("task_type", "CAUSAL_LM")) != "CAUSAL_LM":
        refuse(f"has the task_type {task}", "Choose an adapter for CAUSAL_LM.")
    for key, (variant, advice) in _VARIANTS.items():
        if raw.get(key):
            refuse(f"uses {variant} ({key})", advice)
    if (init := str(raw.get("init_lora_weights", True))).lower() not in _PLAIN_INITS:
        refuse(f"rewrites its base weights by {init} (init_lora_weights)", MERGE_IT)
