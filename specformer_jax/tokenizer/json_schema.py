"""The little that is read here of a JSON Schema. Enforcing one is left to llguidance."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]
# Schemas that all hold at once, each without `$ref`, `allOf`, `anyOf` and `oneOf`.
Branch = list[Schema]

TYPES = frozenset(["string", "integer", "number", "boolean", "null", "array", "object"])
_ESCAPE_OR_BACKTRACKING = re.compile(r"(\(\?<?[=!]|\\[1-9k])|\\.")
_ANNOTATIONS = frozenset(["description", "title", "default", "examples", "$comment"])
_DEFINITIONS = ("$defs", "definitions")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)


class SchemaError(ValueError):
    """Its message ends a sentence about the schema."""


class Budget:
    """Bounds the work on a client's schema, whose alternatives multiply. A step is microseconds."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise SchemaError("it has too many alternatives, or repeats too much")


def resolve(reference: object, root: Schema) -> Any:
    found: Any = root
    try:
        start, *steps = unquote(str(reference)).split("/")
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        start = ""
    if start != "#":
        raise SchemaError(f"its $ref {reference!r} points to nothing in it")
    return found


def branches(schema: object, root: Schema, budget: Budget) -> list[Branch]:
    """The ways to fit a schema that stands in `root`."""

    def expand(schema: object) -> list[Branch]:
        budget.spend(1)
        if not isinstance(schema, Mapping):
            return [] if schema is False else [[]]
        factors = [expand(part) for part in listed(schema, "allOf")]
        if "$ref" in schema:
            factors.append(expand(resolve(schema["$ref"], root)))
        for key in ("anyOf", "oneOf"):
            if choices := listed(schema, key):
                factors.append([branch for choice in choices for branch in expand(choice)])
        found: list[Branch] = [[schema]]
        for factor in factors:
            budget.spend(len(found) * len(factor))
            found = [[*left, *right] for left in found for right in factor]
        return found

    try:
        found = expand(schema)
    except RecursionError:
        raise SchemaError("its $refs go in a circle") from None
    for part in (part for branch in found for part in branch):  # For reading them.
        lists = (part.get(key) for key in ("type", "enum", "required", "properties"))
        budget.spend(1 + sum(len(items) for items in lists if isinstance(items, list | Mapping)))
    return found


def properties_of(part: Schema) -> Schema:
    found = part.get("properties")
    return found if isinstance(found, Mapping) else {}


def required_of(branch: Branch) -> list[str]:
    return [key for part in branch for key in listed(part, "required") if isinstance(key, str)]


def property_schema(branch: Branch, key: str | None) -> Schema:
    """None stands for any key that the branch does not name."""

    def of_part(part: Schema) -> object:
        if key is not None and key in properties_of(part):
            return properties_of(part)[key]
        if key and isinstance(by_pattern := part.get("patternProperties"), Mapping) and by_pattern:
            # Any may apply. Matching a client's patterns here could take exponential time.
            return {"anyOf": [*by_pattern.values(), part.get("additionalProperties", False)]}
        return part.get("additionalProperties", True)

    return {"allOf": [of_part(part) for part in branch]}


def listed(schema: Schema, key: str) -> list[Any]:
    """Empty where the keyword is missing, or is no list."""
    value = schema.get(key)
    return list(value) if isinstance(value, list | tuple) else []


def types_of(branch: Branch) -> frozenset[str]:
    """Those that a value may have."""
    types = TYPES
    for part in branch:
        named = [part["type"]] if isinstance(part.get("type"), str) else listed(part, "type")
        if named:
            types &= {
                name for name in TYPES if name in named or (name == "integer" and "number" in named)
            }
    if (values := constants_of(branch)) is not None:
        types &= set(map(type_of, values))
    return types


def constants_of(branch: Branch) -> list[Any] | None:
    """The values that `enum` and `const` leave. None where it has neither."""
    lists = [listed(part, "enum") for part in branch if "enum" in part]
    lists += [[part["const"]] for part in branch if "const" in part]
    if not lists:
        return None
    others = [set(map(repr, values)) for values in lists[1:]]
    return [value for value in lists[0] if all(repr(value) in other for other in others)]


def admits(branch: Branch, value: object) -> bool:
    """By type, `enum` and `const` alone."""
    kind, values = type_of(value), constants_of(branch)
    is_listed = values is None or any(value == own and kind == type_of(own) for own in values)
    return is_listed and kind in types_of(branch)


def type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    kinds = {bool: "boolean", int: "integer", str: "string", list: "array", Mapping: "object"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), "null")


def needs_backtracking(pattern: object) -> bool:
    """Whether it looks ahead, looks behind or refers back, which no grammar here can."""
    return isinstance(pattern, str) and any(_ESCAPE_OR_BACKTRACKING.findall(pattern))


def without_annotations(
    schema: Any, rename: Callable[[Any], str] | None = None, is_lenient: bool = False
) -> Any:
    """Without what binds no value. `rename` gives each `$ref` a new target, outside the schema."""

    def inner(part: Any) -> Any:
        return without_annotations(part, rename, is_lenient)

    if isinstance(schema, list):
        return [inner(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _ANNOTATIONS or (rename and key in _DEFINITIONS):
            continue
        if is_lenient and key == "pattern" and needs_backtracking(value):
            continue
        if key == "$ref" and rename:
            kept[key] = rename(value)
        elif key in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
            kept[key] = {name: inner(own) for name, own in value.items()}
        else:
            kept[key] = value if key in ("const", "enum") else inner(value)
    return kept


def standalone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with only the definitions that it needs."""
    numbers: dict[str, int] = {}
    targets: list[Any] = []

    def rename(reference: object) -> str:
        if str(reference) not in numbers:
            numbers[str(reference)] = len(targets)
            targets.append(resolve(reference, root))
        return f"#/$defs/{numbers[str(reference)]}"

    own = without_annotations(schema, rename)
    # The list grows as it is read.
    definitions = {str(i): without_annotations(target, rename) for i, target in enumerate(targets)}
    return {**own, "$defs": definitions} if definitions else own
