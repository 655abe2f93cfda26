"""Tools, and small chat templates that know them."""

import itertools
import json
from dataclasses import replace

import pytest
import tokenizers

from specformer_jax.serve.message_parser import MessageParser
from specformer_jax.tokenizer.marks import MARKS
from specformer_jax.tokenizer.thinking import Thinking
from specformer_jax.tokenizer.tokenizer import Tokenizer

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Köln"], "type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
NOTE = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "place": {"$ref": "#/$defs/place"},
    },
    "required": ["text"],
    "$defs": {"place": WEATHER},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
ARGUMENTS = '{"city": "Köln", "days": 2}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
# Like SmolLM3's, it asks for calls and drops those of earlier turns.
DROPPING_TEMPLATE = (
    "{% for tool in tools or [] %}<tool_call> {{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}{% endif %}"
)


def _chat(tools, calls, opening=""):
    return (
        "{% if tools %}<|im_start|>system\n" + tools + "{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
        "{{ m.content }}{% for call in m.tool_calls or [] %}{% set f = call.function %}"
        + calls
        + "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


_BETWEEN = "{{ '\n' if m.content or not loop.first }}"
HERMES_TEMPLATE = _chat(
    "Call in <tool_call> tags: ",
    _BETWEEN
    + "<tool_call>\n{{ {'name': f.name, 'arguments': f.arguments} | tojson }}\n</tool_call>",
)
# It takes one call a turn.
LLAMA3_TEMPLATE = _chat(
    "Call in JSON: ",
    "{{ raise_exception('One call only.') if not loop.first }}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
)
# It opens the thinking itself, and prints True and None as Python does.
QWEN3_5_TEMPLATE = _chat(
    "Call with tags: ",
    _BETWEEN + "<tool_call>\n<function={{ f.name }}>\n{% for key, x in f.arguments | items %}"
    "<parameter={{ key }}>\n{{ x | tojson if x is iterable and x is not string else x }}\n"
    "</parameter>\n{% endfor %}</function>\n</tool_call>",
    "<think>\n",
)


# It drops the calls of earlier turns.
GRANITE_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall after <|tool_call|>: {{ tools | tojson }}<|im_end|>"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GEMMA4_TEMPLATE = (
    '{% macro show(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ "{" }}'
    "{% for k, y in x | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ show(y) }}{% endfor %}}"
    "{% elif x is sequence %}[{% for y in x %}{{ ',' if not loop.first }}{{ show(y) }}{% endfor %}]"
    "{% else %}{{ x | tojson if x is boolean else x }}{% endif %}{% endmacro %}"
) + (
    _chat("Call: ", "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>")
    .replace("<think>", "<|channel>thought")
    .replace("</think>\n\n", "<channel|>")
)


def with_marks(tokenizer, are_special):
    """With a token for each mark of thinking and of calls."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.as_json())
    (backend.add_special_tokens if are_special else backend.add_tokens)(sorted(MARKS))
    return Tokenizer(backend, tokenizer._description, {})


def with_template(tokenizer, template):
    return Tokenizer(tokenizer._backend, replace(tokenizer._description, template=template), {})


def parse_message(pieces, tools, thinking=Thinking.NONE, moves=True, streams=False):
    """The thinking, the content, and the name and arguments of each whole call."""
    parser, calls = MessageParser(tools, thinking, moves, streams), []
    texts = {"thinking": "", "text": ""}
    fed = [parser.feed(piece, False) for piece in pieces]
    for kind, text in itertools.chain(*fed, parser.feed("", True)):
        if kind in texts:
            texts[kind] += text
        elif kind == "call":
            name, arguments = text, ""
        elif kind == "arguments":
            arguments += text
        elif kind == "whole":
            calls.append((name, arguments))
        else:
            with pytest.raises(json.JSONDecodeError):  # No client may run a broken call.
                json.loads(arguments)
    return texts["thinking"], texts["text"], calls
