"""Tools, and the forms in which models call them."""

import contextlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pydantic_core

from specformer_jax.errors import SpecformerError

Schema = Mapping[str, Any]

_NAME = re.compile(r"[^\s<>]{1,256}")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
# What is read here of a tool's schema. llguidance checks the rest, if it is enforced.
_PARTS = {"properties": dict, "required": list}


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


class ToolChoice(NamedTuple):
    is_required: bool = False
    # The one tool to call, once.
    name: str | None = None
    is_parallel: bool = True


class Tools(NamedTuple):
    """Those that one answer may call."""

    form: ToolFormat
    parameters: Mapping[str, Schema]  # By name.
    is_required: bool = False
    is_parallel: bool = True
    # Of the others' schemas, what cannot be enforced is passed over.
    strict: Collection[str] = ()

    @classmethod
    def of(cls, form: ToolFormat, tools: Sequence[Schema], choice: ToolChoice) -> "Tools":
        functions = _functions(tools)
        schemas = dict(map(_name_and_schema, functions))
        if len(schemas) < len(functions):
            raise SpecformerError("Two of the tools have one name. Rename one.")
        if choice.name is not None:
            schemas = {choice.name: schemas[choice.name]}
        strict = {function["name"] for function in functions if function.get("strict")}
        is_parallel = choice.is_parallel and choice.name is None
        return cls(form, schemas, choice.is_required, is_parallel, strict)


def check_choice(tools: Sequence[Schema], choice: ToolChoice) -> None:
    names = [each.get("name") for each in _functions(tools) if isinstance(each, Mapping)]
    if choice.is_required and not (tools and choice.name in (None, *names)):
        raise SpecformerError("'tool_choice' asks for a tool that 'tools' lacks. Add it there.")


def _functions(tools: object) -> list[Any]:
    """Without OpenAI's wrapper. Tools from `chat_template_kwargs` may have any form."""
    items = tools if isinstance(tools, list | tuple) else [tools]
    return [tool.get("function", tool) if isinstance(tool, Mapping) else tool for tool in items]


def _name_and_schema(function: object) -> tuple[str, Schema]:
    match function:
        case {"name": str() as name, **rest} if _NAME.fullmatch(name):
            schema = rest.get("parameters") or _NO_PARAMETERS
            if isinstance(schema, Mapping):
                schema = {k: v for k, v in schema.items() if v is not None or k not in _PARTS}
                if all(isinstance(schema.get(k, kind()), kind) for k, kind in _PARTS.items()):
                    return name, schema
    raise SpecformerError(
        "A tool needs a 'name' without spaces, and its 'parameters' as an object's JSON Schema."
    )


def parse_arguments(given: object) -> object:
    """OpenAI sends a call's as JSON text, and templates expect an object. Other text stays."""
    if isinstance(given, str | bytes):
        with contextlib.suppress(ValueError):
            if isinstance(parsed := pydantic_core.from_json(given), dict):
                return parsed
    return given or {}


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
