"""The grammar of a whole answer: its thinking, and then JSON or tool calls."""

from specformer_jax.sampling.grammar import Grammar, GrammarCompiler, GrammarError
from specformer_jax.tokenizer.json_schema import Schema, SchemaError
from specformer_jax.tokenizer.lark import ANY_TEXT, Lark, lenient, quoted
from specformer_jax.tokenizer.thinking import Thinking
from specformer_jax.tokenizer.tool_calls import Tools


def answer_grammar(
    compiler: GrammarCompiler, thinking: Thinking, schema: Schema | None, tools: Tools | None = None
) -> Grammar:
    """Without a schema, an answer that need not call a tool may be any text."""
    lark = Lark(compiler.control_tokens)
    try:
        if tools and tools.form.has_bare_values:
            _check_as_json(compiler, tools)
        start = f"{_thinking(lark, thinking)} ({_answer(lark, schema, tools)})"
    except SchemaError as error:
        raise GrammarError(str(error)) from None
    return compiler.compile(lark.source(start))


def _thinking(lark: Lark, thinking: Thinking) -> str:
    if thinking is Thinking.NONE:
        return ""
    opening, word, closing = thinking.marks
    rest = lark.text_up_to(closing) + r" /\n{1,2}/?"
    return rest if thinking.is_begun else f"({lark.literal(opening)} {quoted(word)} {rest})?"


def _answer(lark: Lark, schema: Schema | None, tools: Tools | None) -> str:
    if tools is None:
        return lark.json(schema or {})
    opening = tools.form.opening
    if tools.is_required:
        return _calls(lark, tools, lark.literal(opening))
    if schema is not None:
        return f"{_calls(lark, tools, lark.literal(opening))} | {lark.json(schema)}"
    if opening:
        return f"{_calls(lark, tools, lark.text_up_to(opening))} | {ANY_TEXT}"
    return f"{_calls(lark, tools, '')} | {tools.form.other_answers}"


def _calls(lark: Lark, tools: Tools, first_opening: str) -> str:
    form = tools.form
    call = " | ".join(form.grammar(lark, name, schema) for name, schema in _schemas(tools).items())
    rest = lark.rule(f"({call}) {lark.literal(form.closing)}")
    more = f"({lark.literal(form.separator)} {lark.literal(form.opening)} {rest})*"
    return form.grammar_of_all(lark, f"{first_opening} {rest} {more if tools.is_parallel else ''}")


def _check_as_json(compiler: GrammarCompiler, tools: Tools) -> None:
    """So that a form that takes schemas apart refuses what the others do."""
    lark = Lark({})
    rules = [lark.json({"type": "object", **schema}) for schema in _schemas(tools).values()]
    compiler.compile(lark.source(" | ".join(f'"{i}:" {rule}' for i, rule in enumerate(rules))))


def _schemas(tools: Tools) -> dict[str, Schema]:
    named = tools.parameters.items()
    return {name: schema if name in tools.strict else lenient(schema) for name, schema in named}
