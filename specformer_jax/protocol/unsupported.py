"""Fields of other servers that would change an answer. Any other unknown field is ignored."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from specformer_jax.protocol.errors import RequestError


class Unsupported(NamedTuple):
    # The values that ask for nothing, and so are accepted.
    neutral: tuple[object, ...] = ()
    # The field that does its job here.
    instead: str | None = None


_OFF, _ON, _ZERO, _ONE = (Unsupported((value,)) for value in (False, True, 0, 1))
_EMPTY = Unsupported(([], {}, ""))
_SCHEMA = Unsupported(("", {}, []), "response_format")

_OPENAI = {
    "best_of": _ONE,
    "echo": _OFF,
    "function_call": Unsupported(("none", "auto"), "tool_choice"),
    "functions": Unsupported(([],), "tools"),
    "modalities": Unsupported((["text"],)),
    "n": _ONE,
    "suffix": Unsupported(("",)),
    "tool_choice": Unsupported(("none", "auto")),
    "tools": _EMPTY,
    "web_search_options": Unsupported(),
}
_VLLM = {
    "add_special_tokens": _ON,
    "allowed_token_ids": _EMPTY,
    "bad_words": _EMPTY,
    "chat_template": Unsupported(("",)),
    "guided_choice": _SCHEMA,
    "guided_grammar": _SCHEMA,
    "guided_json": Unsupported((), "response_format"),
    "guided_regex": _SCHEMA,
    "guided_whitespace_pattern": _SCHEMA,
    "include_reasoning": _ON,
    "include_stop_str_in_output": _OFF,
    "length_penalty": _ONE,
    "logits_processors": _EMPTY,
    "logprob_token_ids": _EMPTY,
    "prompt_embeds": Unsupported(),
    "prompt_logprobs": Unsupported(),
    "repetition_detection": Unsupported(),
    "return_tokens_as_token_ids": _OFF,
    "skip_special_tokens": _ON,
    "stop_token_ids": Unsupported(([],), "stop"),
    "structural_tag": _SCHEMA,
    "structured_outputs": _SCHEMA,
    "thinking_token_budget": Unsupported((-1,)),
    "truncate_prompt_tokens": Unsupported(),
    "use_beam_search": _OFF,
    "watermarking": _OFF,
}
# A sampler's other settings, such as `mirostat_tau`, do nothing while these leave it off.
_LLAMA_CPP = {
    "dry_multiplier": _ZERO,
    "dynatemp_range": _ZERO,
    "grammar": _SCHEMA,
    "json_schema": Unsupported((), "response_format"),
    "lora": _EMPTY,
    "min_keep": Unsupported((0, 1)),
    "mirostat": _ZERO,
    "mirostat_mode": _ZERO,
    "n_indent": _ZERO,
    "n_predict": Unsupported((-1,), "max_tokens"),
    "n_probs": Unsupported((0,), "logprobs"),
    "reasoning_budget": Unsupported((-1,), "thinking_token_budget"),
    "repeat_penalty": Unsupported((1,), "repetition_penalty"),
    "samplers": _EMPTY,
    "tfs_z": _ONE,
    "top_n_sigma": Unsupported((-1, 0)),
    "typical_p": _ONE,
    "xtc_probability": _ZERO,
}
_SGLANG = {
    "ebnf": _SCHEMA,
    "lora_path": Unsupported(("",)),
    "min_new_tokens": Unsupported((0,), "min_tokens"),
    "no_stop_trim": _OFF,
    "regex": _SCHEMA,
    "stop_regex": Unsupported(([], ""), "stop"),
}
# A kind of request that has one of these among its own fields honours it.
UNSUPPORTED: Mapping[str, Unsupported] = _OPENAI | _VLLM | _LLAMA_CPP | _SGLANG


def check_neutral(name: str, value: object, field: Unsupported) -> None:
    if value is None or value in field.neutral:
        return
    advice = f"Use '{field.instead}'" if field.instead else "Leave it out"
    if field.neutral:
        advice += f", or set it to {json.dumps(field.neutral[0])}"
    raise RequestError(name, f"It is not supported here. {advice}.", "unsupported_parameter")
