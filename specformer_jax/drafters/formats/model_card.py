"""An exported head's README, with the command for each engine."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence

import yaml

from specformer_jax.drafters.base import TrainedSettings
from specformer_jax.files.hub import is_hub_name

_TITLES = {"eagle3": "EAGLE-3", "dflash": "DFlash", "dspark": "DSpark"}
_CARD = """\
---
{metadata}---

# {title} head

A draft head for speculative decoding, exported by specformer-jax. It drafts {depth} tokens a step
for this model, with these variables in its chat template:

{target}

Run each command in this folder. If the model is a LoRA adapter, the other engines need it merged.

## vLLM

{vllm}

## SGLang

{sglang}

## llama.cpp

`convert_hf_to_gguf.py` is in llama.cpp's source.

{llama_cpp}

## specformer-jax

{specformer}
"""


def model_card(
    settings: TrainedSettings, model: str, revision: str | None, options: Mapping[str, object]
) -> str:
    kind, depth, on_hub = settings.kind, settings.depth, is_hub_name(model)
    at = ["--revision", revision] if revision else []
    speculation = {"method": kind, "model": ".", "num_speculative_tokens": depth}
    sglang = [
        *("python", "-m", "sglang.launch_server", "--model-path", model, *at),
        *("--speculative-algorithm", kind.upper(), "--speculative-draft-model-path", "."),
        *("--speculative-num-draft-tokens", depth + 1),
        *["--speculative-num-steps", depth, "--speculative-eagle-topk", 1] * (kind == "eagle3"),
    ]
    folder, convert = "target" if on_hub else model, ("python", "convert_hf_to_gguf.py")
    llama_cpp: list[Sequence[object]] = [
        *[["hf", "download", model, *at, "--local-dir", folder]] * on_hub,
        [*convert, folder, "--outfile", "target.gguf"],
        [*convert, ".", "--target-model-dir", folder, "--outfile", "head.gguf"],
        [
            *("llama-server", "-m", "target.gguf", "-md", "head.gguf"),
            *("--spec-type", f"draft-{kind}", "--spec-draft-n-max", depth),
        ],
    ]
    metadata = {"tags": ["speculative-decoding", kind], **({"base_model": model} if on_hub else {})}
    return _CARD.format(
        metadata=yaml.safe_dump(metadata),
        title=_TITLES[kind],
        depth=depth,
        target=_verbatim(f"{model}\n{json.dumps(dict(options))}"),
        vllm=_commands(
            ["vllm", "serve", model, *at, "--speculative-config", json.dumps(speculation)]
        ),
        sglang=_commands(sglang),
        llama_cpp=_commands(*llama_cpp),
        specformer=_commands(["specformer", "serve", "--model", model, *at, "--head", "."]),
    )


def _commands(*commands: Sequence[object]) -> str:
    return _verbatim("\n".join(shlex.join(map(str, words)) for words in commands), "sh")


def _verbatim(text: str, language: str = "") -> str:
    """The fence is longer than any in the text, so no name can end it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
