"""Tools, and the forms in which models call them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Schema = Mapping[str, Any]


@dataclass(frozen=True)
class ToolFormat:
    # Around each call, and between two.
    opening: str
    closing: str
    separator: str
    # Beside "name", in the call's JSON object. None: the call has XML tags instead.
    arguments_key: str | None

    @staticmethod
    def of(template: str) -> "ToolFormat | None":
        """The form that a chat template teaches the model."""
        signs = {"<function=": QWEN3_5, "<tool_call>": HERMES, '"parameters": ': LLAMA3}
        return next((form for sign, form in signs.items() if sign in template), None)


HERMES = ToolFormat("<tool_call>", "</tool_call>", "\n", "arguments")  # Qwen and SmolLM3.
QWEN3_5 = ToolFormat("<tool_call>", "</tool_call>", "\n", None)
LLAMA3 = ToolFormat("", "", "; ", "parameters")


class Tools(NamedTuple):
    """Those that one answer may call."""

    form: ToolFormat
    parameters: Mapping[str, Schema]  # By name.
    is_required: bool = False
    is_parallel: bool = True


def write_hermes_calls(content: str, calls: Sequence[Mapping[str, Any]]) -> str:
    """An assistant's turn as the model wrote it, for a template that would drop its calls."""
    functions = (call["function"] for call in calls)
    objects = ({"name": f["name"], "arguments": f["arguments"]} for f in functions)
    lines = (json.dumps(call, ensure_ascii=False) for call in objects)
    written = (f"{HERMES.opening}\n{line}\n{HERMES.closing}" for line in lines)
    return HERMES.separator.join(filter(None, [content, *written]))


def is_bare_text(schema: object) -> bool:
    """Whether a parameter in XML tags is written as it is, and not as JSON."""
    keys = {"type", "enum", "title", "description", "default", "examples"}
    return isinstance(schema, Mapping) and schema.get("type") == "string" and schema.keys() <= keys
