"""The Lark grammar of a whole answer: its thinking, and then JSON or tool calls."""

import json
from collections.abc import Mapping

from specformer_jax.sampling.grammar import Grammar, GrammarCompiler, GrammarError
from specformer_jax.tokenizer.thinking import CLOSING, OPENING, Thinking
from specformer_jax.tokenizer.tool_calls import Schema, ToolFormat, Tools, is_bare_text

# As chat templates write JSON. With free whitespace small models pad without end, and fewer
# tokens are forced. A schema's own "x-guidance" overrides this.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance follows $refs by recursion, and a chain of thousands would overflow the stack.
MOST_OBJECTS = 1000
_SHARED_KEYS = ("$defs", "definitions", "x-guidance")
_ANY_TEXT = "/(?s:.*)/"


def answer_grammar(
    compiler: GrammarCompiler, thinking: Thinking, schema: Schema | None, tools: Tools | None = None
) -> Grammar:
    """Without a schema, an answer that need not call a tool may be any text."""
    lark = _Lark(compiler.control_tokens)
    if tools is None:
        answer = lark.json(schema or {})
    elif tools.is_required or schema is not None:
        answer = _calls(lark, tools, lark.literal(tools.form.opening))
        answer += "" if tools.is_required else f" | {lark.json(schema or {})}"
    elif tools.form.opening:
        answer = f"{_calls(lark, tools, lark.text_up_to(tools.form.opening))} | {_ANY_TEXT}"
    else:
        answer = _calls(lark, tools, "") + r" | /\s*[^\s{](?s:.*)/"
    rest = lark.text_up_to(CLOSING) + r" /\n{1,2}/?" if thinking is not Thinking.NONE else ""
    thought = f"({lark.literal(OPENING)} {rest})?" if thinking is Thinking.OPTIONAL else rest
    return compiler.compile("\n".join([f"start: {thought} ({answer})", *lark.rules]))


class _Lark:
    """Pieces of a grammar. A client's names and schemas enter it only as JSON."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self._control_tokens = control_tokens
        self.rules: list[str] = []

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        if text in self._control_tokens:
            return f"<[{self._control_tokens[text]}]>"
        return json.dumps(text, ensure_ascii=False) if text else ""

    def text_up_to(self, mark: str) -> str:
        if mark in self._control_tokens:
            return f"{_ANY_TEXT} {self.literal(mark)}"
        return self.rule(f"{_ANY_TEXT} {self.literal(mark)}", "[lazy]")

    def json(self, schema: Schema) -> str:
        objects: list[object] = []
        try:
            text = json.dumps({"x-guidance": SPACING, **schema}, allow_nan=False)
            json.loads(text, object_hook=objects.append)
        except (TypeError, ValueError, RecursionError) as error:
            raise GrammarError(f"it is not JSON ({error})") from None
        if len(objects) > MOST_OBJECTS:
            raise GrammarError(f"it has over {MOST_OBJECTS:,} objects")
        return self.rule(f"%json {text}")


def _calls(lark: _Lark, tools: Tools, first_opening: str) -> str:
    form = tools.form
    lenient = {"x-guidance": {**SPACING, "lenient": True}}
    call = " | ".join(
        _call(lark, form, name, schema if name in tools.strict else {**lenient, **schema})
        for name, schema in tools.parameters.items()
    )
    line_break = lark.literal("\n" if form.opening else "")
    rest = lark.rule(f"{line_break} ({call}) {line_break} {lark.literal(form.closing)}")
    more = f"({lark.literal(form.separator)} {lark.literal(form.opening)} {rest})*"
    return f"{first_opening} {rest} {more if tools.is_parallel else ''}"


def _call(lark: _Lark, form: ToolFormat, name: str, parameters: Schema) -> str:
    if form.arguments_key:
        start = f'{{"name": {json.dumps(name)}, "{form.arguments_key}": '
        return f'{lark.literal(start)} {lark.json({"type": "object", **parameters})} "}}"'
    shared = {key: value for key, value in parameters.items() if key in _SHARED_KEYS}
    parts, required = [lark.literal(f"<function={name}>\n")], parameters.get("required", ())
    for key, schema in parameters.get("properties", {}).items():
        tag = lark.literal(f"<parameter={key}>\n")
        value = _xml_value(lark, schema if isinstance(schema, Mapping) else {}, shared)
        parts.append(f'({tag} {value} "\\n")' + ("" if key in required else "?"))
    return " ".join([*parts, lark.literal("</function>")])


def _xml_value(lark: _Lark, schema: Schema, shared: Schema) -> str:
    closing = "\n</parameter>"
    if not is_bare_text(schema):
        return f"{lark.json({**shared, **schema})} {lark.literal(closing)}"
    if isinstance(choices := schema.get("enum"), list) and choices:
        return f"({' | '.join(lark.literal(f'{choice}{closing}') for choice in choices)})"
    return lark.text_up_to(closing)
