"""The form of Qwen3.5 and Qwen3-Coder. A string is bare, so only the schema tells a value's type.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from specformer_jax.tokenizer.json_schema import (
    Branch,
    Schema,
    SchemaError,
    branches,
    constants_of,
    listed,
    standalone,
    type_of,
    types_of,
)
from specformer_jax.tokenizer.lark import Lark, quoted
from specformer_jax.tokenizer.marks import CALL_CLOSING, CALL_OPENING
from specformer_jax.tokenizer.string_grammar import bare_string, text_without_lines
from specformer_jax.tokenizer.tool_formats.base import Call, ToolFormat, UnfinishedCallError

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_FUNCTION_END = re.compile(r"\s*</function>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?")
# A value may hold the closing tag, so that counts only before the next tag.
_PARAMETER_END = re.compile(r"</parameter>(?=\s*(?:<parameter=|</function>))")
_PARAMETER_LINE = re.compile(r"\n<parameter=[^>\n]+>\n")
_CLOSING = quoted("\n</parameter>\n")
_ONE_VALUE = text_without_lines(["</parameter>\n", "<parameter="])
# Qwen3.5's template prints Python's words, and its successors' print JSON's.
_WORDS = {"true": True, "false": False, "null": None, "none": None}


class Qwen35(ToolFormat):
    sign = "<function="
    opening, closing, separator = CALL_OPENING, CALL_CLOSING, "\n"
    has_bare_values = True

    def render(self, call: Call) -> str:
        tags = "".join(
            f"<parameter={key}>\n{_rendered(value)}\n</parameter>\n"
            for key, value in call.arguments.items()
        )
        return f"{self.opening}\n<function={call.name}>\n{tags}</function>\n{self.closing}"

    def grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        objects = _object_branches(parameters)
        choices = (lark.rule(_parameters_grammar(lark, branch, parameters)) for branch in objects)
        start = quoted(f"\n<function={name}>\n")
        return f"{start} ({' | '.join(dict.fromkeys(choices))})"

    def parse(self, text: str, tools: Mapping[str, Schema]) -> tuple[list[Call], int]:
        if not (function := _FUNCTION.match(text)):
            raise ValueError("A call begins with its function.")
        texts, place = {}, function.end()
        while parameter := _PARAMETER.match(text, place):
            if not (end := _PARAMETER_END.search(text, parameter.end())):
                raise UnfinishedCallError
            if _PARAMETER_LINE.search(text, parameter.end(), end.start()):
                raise ValueError("A parameter was left open.")
            texts[parameter[1]] = text[parameter.end() : end.start()].removesuffix("\n")
            place = end.end()
        if not (last := _FUNCTION_END.match(text, place)):
            raise ValueError("A call ends with its function.")
        arguments = _arguments(texts, tools.get(function[1], {}))
        return [Call(function[1], arguments)], self.end_of_call(text, last.end())


QWEN3_5 = Qwen35()


def _rendered(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)


def _object_branches(parameters: Schema) -> list[Branch]:
    return [branch for branch in branches(parameters, parameters) if "object" in types_of(branch)]


def _properties(part: Schema) -> Schema:
    found = part.get("properties")
    return found if isinstance(found, Mapping) else {}


def _required(branch: Branch) -> list[str]:
    return [key for part in branch for key in listed(part, "required") if isinstance(key, str)]


def _schema_of(key: str | None, branch: Branch) -> Schema:
    """Of a parameter. None stands for any that has no name in the schema."""
    parts = (
        _properties(part).get(key or "", part.get("additionalProperties", True)) for part in branch
    )
    return {"allOf": [part for part in parts if part is not True] or [True]}


def _parameters_grammar(lark: Lark, branch: Branch, root: Schema) -> str:
    required = _required(branch)
    keys = dict.fromkeys([*(key for part in branch for key in _properties(part)), *required])
    tags, pieces = [quoted(f"<parameter={key}>\n") for key in keys], []
    for key, tag in zip(keys, tags, strict=True):
        if value := _value_grammar(lark, _schema_of(key, branch), root):
            pieces.append(f"({tag} {value})" + ("" if key in required else "?"))
    takes_others = not keys or any("additionalProperties" in part for part in branch)
    if takes_others and (value := _value_grammar(lark, _schema_of(None, branch), root)):
        tag = r"/<parameter=[^<>\n]+>\n/" + (f" & ~({' | '.join(tags)})" if tags else "")
        pieces.append(f"({lark.terminal(tag)} {value})*")
    return " ".join([*pieces, quoted("</function>\n")])


def _value_grammar(lark: Lark, schema: Schema, root: Schema) -> str:
    """Up to the next tag. Empty where no value fits."""
    choices, json_types = [], set()
    for branch in branches(schema, root):
        types = types_of(branch)
        if "string" in types:
            text = lark.terminal(f"{bare_string(branch)} & {lark.terminal(_ONE_VALUE)}")
            choices.append(lark.terminal(f"{text} {_CLOSING}"))
        for word in (True, False, None):
            if _admits(branch, word):
                spellings = f'("{word}" | "{json.dumps(word)}")'
                choices.append(lark.terminal(f"{spellings} {_CLOSING}"))
        json_types |= types - {"string", "boolean", "null"}
    if json_types:
        options = {key: root[key] for key in ["x-guidance"] if key in root}
        own = standalone({**schema, "type": sorted(json_types)}, root)
        choices.append(f"{lark.json({**options, **own})} {_CLOSING}")
    return lark.rule(" | ".join(dict.fromkeys(choices))) if choices else ""


def _arguments(texts: Mapping[str, str], parameters: Schema) -> dict[str, Any]:
    """Typed by the alternative of the schema that they fit best."""
    readings = []
    with contextlib.suppress(SchemaError):
        for branch in _object_branches(parameters):
            typed = {
                key: _typed(texts[key], branches(_schema_of(key, branch), parameters))
                for key in texts
            }
            misfits = sum(not fits for _, fits in typed.values())
            misfits += sum(key not in texts for key in _required(branch))
            unnamed = sum(all(key not in _properties(part) for part in branch) for key in texts)
            readings.append(((misfits, unnamed), typed))
    untyped = {key: _typed(text, [[]]) for key, text in texts.items()}
    _, best = min(readings, key=lambda reading: reading[0], default=(None, untyped))
    return {key: value for key, (value, _) in best.items()}


def _typed(text: str, choices: list[Branch]) -> tuple[Any, bool]:
    """The value, and whether its type fits. A text is a string only if it can be nothing else."""
    word = text.strip()
    try:
        value = _WORDS[word.lower()] if word.lower() in _WORDS else json.loads(word, strict=False)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        value = text
    fits_as_text = any(_admits(branch, text) for branch in choices)
    is_as_rendered = text in (str(value), json.dumps(value)) or isinstance(value, dict | list)
    if fits_as_text and (isinstance(value, str) or not is_as_rendered):
        return text, True
    if any(_admits(branch, value) for branch in choices):
        return value, True
    may_be_text = fits_as_text or any("string" in types_of(branch) for branch in choices)
    return text if may_be_text else value, fits_as_text


def _admits(branch: Branch, value: object) -> bool:
    values = constants_of(branch)
    return type_of(value) in types_of(branch) and (values is None or value in values)
