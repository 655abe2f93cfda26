"""Settings from a YAML file and `key=value` overrides, checked against a schema."""

import difflib
import os
import reprlib
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import pydantic

from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import as_path, explain_failure
from specformer_jax.files.text import decode_text, plain_key
from specformer_jax.files.yaml_text import MAX_DEPTH, parse_word, parse_yaml

MAX_CONFIG_BYTES = 2**20
# Its keys are a chat template's variables, which are known only as they are written.
VERBATIM_SECTION = "template_options"
Schema = TypeVar("Schema", bound=pydantic.BaseModel)


class Settings(pydantic.BaseModel):
    """The base of every section of a config."""

    # Deferring the build keeps schemas that a command never uses out of its start-up time.
    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_as_meant(cls, values: Any) -> Any:
        """A blank takes the default, unless None is one of the key's values."""
        if not isinstance(values, Mapping):
            return values
        kept = dict(values)
        for key in values.keys() & cls.model_fields.keys():
            annotation = cls.model_fields[key].annotation
            kept[key] = _as_meant(values[key], annotation)
            if values[key] is None and type(None) not in typing.get_args(annotation):
                del kept[key]
        return kept


def _as_meant(value: Any, annotation: Any) -> Any:
    kind, members = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(value, str) and kind in (list, tuple):
        return [value]
    if isinstance(value, str) and kind is typing.Literal:
        return next((name for name in members if name == value.strip().lower()), value)
    types = (annotation, *members)
    if isinstance(value, bool) and (int in types or float in types) and bool not in types:
        return str(value).lower()  # Which is refused, where pydantic would take True for 1.
    return value


def read_settings(
    path: str | os.PathLike[str] | None, overrides: Sequence[str] = ()
) -> dict[str, Any]:
    """The file on top of those that it `extends`, and the overrides on top of that."""
    values = {} if path is None else _read_file(path, ())
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(plain_key(part) for part in key.split(".")):
            raise SpecformerError(
                f"'{override}' is not an override. Write key=value, such as train.steps=100."
            )
        origin = f"'{override}'"
        values = merge(values, _with_plain_keys({key: parse_word(text.strip(), origin)}, origin))
    return values


def _read_file(path: str | os.PathLike[str], children: tuple[str, ...]) -> dict[str, Any]:
    file, origin = as_path(path), os.fspath(path)
    if str(file) in children:
        raise SpecformerError(f"{origin} extends itself, by way of {children[-1]}. Break the loop.")
    action = f"read what {children[-1]} extends," if children else "read the config"
    with explain_failure(action, path), file.open("rb") as stream:
        data = stream.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise SpecformerError(f"{origin} is over 1 MiB. Check that it is a config.")
    values = parse_yaml(decode_text(data, origin), origin)
    if not isinstance(values, dict | None):
        raise SpecformerError(
            f"{origin} should hold `key: value` lines. Check that it is a config."
        )
    values = _with_plain_keys(values or {}, origin)
    parent = values.pop("extends", None)
    if parent is None:
        return values
    if not isinstance(parent, str):
        raise SpecformerError(f"{origin}: 'extends' should be the path of one config file.")
    if "://" not in parent and not parent.startswith("~"):
        parent = file.parent / parent
    return merge(_read_file(parent, (*children, str(file))), values)


def _with_plain_keys(value: Any, origin: str) -> Any:
    """`Max-Length` means `max_length`, and `a.b: 1` means `a: {b: 1}`."""
    if isinstance(value, list):
        return [_with_plain_keys(item, origin) for item in value]
    if not isinstance(value, dict):
        return value
    section: dict[str, Any] = {}
    written_as: dict[tuple[str, ...], str] = {}
    for written, item in value.items():
        first, *rest = written.split(".")
        if len(rest) > MAX_DEPTH:
            raise SpecformerError(f"The key {reprlib.repr(written)} has too many dots. Check it.")
        if plain_key(first) == VERBATIM_SECTION:
            path = VERBATIM_SECTION, *map(str.strip, rest)
        else:
            path, item = tuple(map(plain_key, (first, *rest))), _with_plain_keys(item, origin)
        if (earlier := written_as.setdefault(path, written)) != written:
            raise SpecformerError(
                f"{origin}: '{earlier}' and '{written}' are the same key. Keep one of them."
            )
        for key in reversed(path):
            item = {key: item}
        _merge_into(section, item)
    return section


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Sections merge key by key, and all else is replaced."""
    merged: dict[str, Any] = {}
    for values in (base, changes):
        _merge_into(merged, values)
    return merged


def _merge_into(section: dict[str, Any], changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        has_section = isinstance(section.get(key), dict)
        if isinstance(value, dict):
            if not has_section:
                section[key] = {}
            _merge_into(section[key], value)
        elif value is not None or not has_section:  # An empty section changes nothing.
            section[key] = value


def validate(schema: type[Schema], mapping: object, origin: str, *, prefix: str = "") -> Schema:
    """`mapping` as a `schema`. `prefix` is the section that it came from, for messages."""
    try:
        return schema.model_validate(mapping)
    except pydantic.ValidationError as error:
        root = (prefix,) if prefix else ()
        known = list(_known_keys(schema, root))
        problems: dict[str, str] = {}
        # A mistyped key comes first, since it is often why another is missing.
        for detail in sorted(error.errors(), key=lambda d: d["type"] != "extra_forbidden"):
            location = (*root, *_location(detail, mapping))
            name = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in location)[1:]
            problem = _describe(detail, name, location, known)
            problems.setdefault(name, problem)  # A union fails once for each of its members.
        raise SpecformerError(f"{origin}: {' '.join(list(problems.values())[:5])}") from None


def _location(detail: Mapping[str, Any], value: Any) -> Iterator[str | int]:
    """The keys that lead to an error, without the union members that pydantic puts among them."""
    for index, part in enumerate(detail["loc"], 1):
        is_list = isinstance(value, list | tuple)
        if part in (value if isinstance(value, Mapping) else range(len(value) if is_list else 0)):
            value = value[part]
        elif detail["type"] not in ("missing", "extra_forbidden") or index < len(detail["loc"]):
            continue
        yield part


def _describe(
    detail: Mapping[str, Any],
    name: str,
    location: tuple[str | int, ...],
    known: list[tuple[str, ...]],
) -> str:
    if detail["type"] == "extra_forbidden":
        key = tuple(part for part in location if isinstance(part, str))
        return f"'{name}' is not a setting. {_suggest(key, known)}"
    if detail["type"] == "missing":
        return f"'{name}' is required. Set it."
    if detail["type"] == "value_error":
        reason = str(detail["ctx"]["error"]).rstrip(".")
        return f"'{name}': {reason}." if name else f"{reason}."
    reason = {
        "model_type": "should be a section of `key: value` lines",
        "tuple_type": "should be a list, such as [a, b]",
        "list_type": "should be a list, such as [a, b]",
        "string_type": "should be text (put it in quotes)",
    }.get(detail["type"], detail["msg"].partition(", unable")[0].partition(", got")[0])
    reason = reason[reason.find("should") :] if "should" in reason else f"is wrong ({reason})"
    subject = f"'{name}'" if name else "It"
    return f"{subject} {reason}, but is {reprlib.repr(detail['input'])}."


def _suggest(key: tuple[str, ...], known: list[tuple[str, ...]]) -> str:
    """The same name in another section, else a near name in this one, else one anywhere."""
    siblings = [other for other in known if other[:-1] == key[:-1]]
    for candidates, cutoff in ((known, 1.0), (siblings, 0.6), (known, 0.75)):
        names = [other[-1] for other in candidates]
        if nearest := difflib.get_close_matches(key[-1], names, 1, cutoff):
            matches = [".".join(other) for other in candidates if other[-1] == nearest[0]]
            return f"Did you mean {' or '.join(map(repr, matches))}?"
    return f"The settings here are: {', '.join(other[-1] for other in siblings) or 'none'}."


def _known_keys(annotation: Any, parent: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        for name, field in annotation.model_fields.items():
            yield (*parent, name)
            yield from _known_keys(field.annotation, (*parent, name))
    for argument in typing.get_args(annotation):
        yield from _known_keys(argument, parent)
