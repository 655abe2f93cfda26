"""YAML read the way that a config's writer means it."""

import re
from typing import Any, ClassVar

import yaml

from specformer_jax.errors import SpecformerError

MAX_VALUES = 100_000
MAX_DEPTH = 32
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """`5e-4` is a number and `no` is false, while `0123456`, `12:30` and dates stay text.

    Neither YAML 1.1 nor 1.2 reads them all so.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [rule for rule in rules if rule[0].removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_implicit_resolver(_TAG + "int", re.compile(r"[-+]?(0|[1-9][0-9_]*)$"), "-+0123456789")
_Loader.add_implicit_resolver(
    _TAG + "float",
    re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)$"),
    "-+.0123456789",
)


def parse_yaml(text: str, origin: str) -> Any:
    """The value of one YAML document. Its keys are text."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_tree(root, origin)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        fix = "Indent with spaces." if "\\t" in problem else "Check the indentation and quotes."
        if "\xa0" in "".join(
            text.splitlines()[max(line - 2, 0) : line]
        ):  # As web pages are copied.
            fix = "Replace the no-break space in this line, or the one above, with a plain space."
        raise SpecformerError(f"{origin}, line {line}: not YAML ({problem}). {fix}") from None
    except RecursionError:
        raise _too_large(origin) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # PyYAML lets plain errors out for a tag that does not fit its value.
        problem = str(error).partition("\n")[0]
        raise SpecformerError(f"{origin} is not YAML ({problem}). Check the file.") from None


def parse_word(text: str, origin: str) -> Any:
    """A value typed on the command line, where `#` and `: ` are ordinary text."""
    is_mapping = re.match(r"""\{\s*(\}$|["']?[\w.-]+["']?:)""", text)  # Not `{a} template`.
    is_quoted = text[:1] in ("'", '"') and text.endswith(text[0])
    is_text = _Loader("").resolve(yaml.ScalarNode, text, (True, False)) == _TAG + "str"
    if is_text and not (is_mapping or is_quoted or text.startswith("[")):
        return text
    return parse_yaml(text, origin)


def _check_tree(root: yaml.Node, origin: str) -> None:
    """Walks the document with its aliases written out, before anything is built from it."""
    pending, count = [(root, 0)], 1
    while pending:
        node, depth = pending.pop()
        children = []
        if isinstance(node, yaml.MappingNode):
            _check_keys(node, origin)
            children = [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = node.value
        count += len(children)
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise _too_large(origin)
        pending += [(child, depth + 1) for child in children]


def _check_keys(mapping: yaml.MappingNode, origin: str) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise SpecformerError(
                f"{origin}, line {line}: a key must be a name. Put text with braces in quotes."
            )
        if key.tag != _TAG + "merge":
            key.tag = _TAG + "str"
        if key.value in lines:
            raise SpecformerError(
                f"{origin}, line {line}: '{key.value}' is already set on line "
                f"{lines[key.value]}. Keep one of them."
            )
        lines[key.value] = line


def _too_large(origin: str) -> SpecformerError:
    return SpecformerError(
        f"{origin} has over {MAX_VALUES:,} values or {MAX_DEPTH} levels once its aliases are "
        "written out. Check that it is a config."
    )
