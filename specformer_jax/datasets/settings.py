"""A record's own settings, from the forms in which files keep them to those of a request."""

import re
from collections.abc import Callable
from typing import Any

from specformer_jax.datasets.fields import (
    Fields,
    as_flag,
    as_mapping,
    as_structure,
    as_whole_number,
)
from specformer_jax.datasets.messages import as_objects, as_tools, wrapped
from specformer_jax.protocol.schema import ChatFields, SamplingFields

_CAPS = ("max_new_tokens", "max_completion_tokens", "max_tokens")
_FLAGS = {"ignore_eos", "parallel_tool_calls", "add_generation_prompt", "continue_final_message"}
# All are small, so a comma in one is a decimal comma.
_FRACTIONS = {"temperature", "top_p", "min_p"}
_FRACTIONS |= {"repetition_penalty", "frequency_penalty", "presence_penalty"}
# Data sets use these names for other things too. A field of another form then stays unused.
_READERS: dict[str, Callable[[Any], Any]] = {
    "tools": as_tools,
    "functions": as_tools,
    "documents": as_objects,
    "chat_template_kwargs": as_mapping,
    "prediction": lambda value: value if "content" in (as_mapping(value) or ()) else None,
    "logprobs": lambda value: None if isinstance(as_structure(value), list | dict) else value,
}


def read_settings(
    fields: Fields,
    kind: type[SamplingFields],
    *,
    is_request: bool,
    continues: bool,
    has_bare_tools: bool,
) -> SamplingFields:
    """`continues` is the layout's default. `has_bare_tools`: it leaves out OpenAI's wrapper."""
    values: dict[str, Any] = {}
    for name, value in fields.unused().items():
        if name not in kind.model_fields and name not in kind.UNSUPPORTED:
            continue
        if name not in _READERS:
            values[name] = _as_setting(name, fields.first(name)[1])
        elif (found := fields.optional(_READERS[name], name)) is not None:
            values[name] = _as_setting(name, found)
        elif is_request:
            values[name] = value
    if isinstance(stop := fields.values.get("stop"), str) and stop.isspace():  # No blank here.
        values["stop"] = stop
    if kind is ChatFields:
        if as_tools(values.get("functions")) and "tools" not in values:
            values["tools"], has_bare_tools = values.pop("functions"), True
        if has_bare_tools and as_tools(values.get("tools")):
            values["tools"] = [wrapped(tool) for tool in values["tools"]]
        if continues:
            variables = as_mapping(values.get("chat_template_kwargs")) or {}
            values["chat_template_kwargs"] = {"continue_final_message": True, **variables}
    return kind.from_values(values)


def _as_setting(name: str, value: Any) -> Any:
    """A table's cell holds text, and pandas turns a column with gaps into floats."""
    if name in _CAPS:
        return as_whole_number(name, value, least=1, most=2**63 - 1)
    if name == "seed":
        return as_whole_number(name, value, least=-(2**63), most=2**64 - 1)
    if name in ("cache_salt", "prompt_cache_key"):
        return value
    if name in _FRACTIONS and re.fullmatch(r"\s*-?\d?[.,]\d+\s*", str(value)):
        return float(str(value).replace(",", "."))
    parsed = as_structure(value)
    if name == "stop":
        is_list = isinstance(parsed, list) and all(isinstance(stop, str) for stop in parsed)
        return parsed if is_list else value
    if (name in _FLAGS or isinstance(parsed, str)) and (flag := as_flag(parsed)) is not None:
        return flag
    return int(parsed) if isinstance(parsed, float) and parsed.is_integer() else parsed
