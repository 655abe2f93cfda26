import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specformer_jax.serve.message_parser import MessageParser, Piece
from specformer_jax.tokenizer.thinking import Thinking
from specformer_jax.tokenizer.tool_calls import Tools
from specformer_jax.tokenizer.tool_formats import HERMES, LLAMA3, QWEN3_5
from specformer_jax.tokenizer.tool_formats.base import Call
from tests.support.tools import NOTE, WEATHER, parse_message

OSLO = ("weather", {"city": "Oslo", "days": 2})
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
BARE = '{"name": "weather", "parameters": {"city": "Oslo", "days": 2}}'
NO_TEXT = CALL.replace("Oslo", "\\ud800")
UNESCAPED = CALL.replace("Oslo", 'Os"lo')
UNCLOSED = "<tool_call>\n<function=note>\n<parameter=text>\na\n</function>\n</tool_call>"
BROKEN = '<tool_call>{"name": "weather",}</tool_call>'
MARKS = 'End "with" </tool_call> or </function>\n</tool_call>, after </parameter>.'
QUOTING = f"<tool_call>{json.dumps({'name': 'note', 'arguments': {'text': MARKS}})}</tool_call>"


def xml(name, **values):
    tags = "".join(f"<parameter={k}>\n{value}\n</parameter>\n" for k, value in values.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


UNKNOWN = CALL.replace("weather", "launch")
FLAT = '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>'
LEFT_OPEN = xml("weather", **OSLO[1]).replace("</parameter>\n", "", 1)
STRAY_TEXT = xml("weather", **OSLO[1]).replace("<parameter=city>", "city:")


def parse(pieces, form, thinking=Thinking.OPTIONAL, moves=True, streams=False, **options):
    tools = form and Tools(form, {"weather": WEATHER, "note": NOTE, "time": {}}, **options)
    thought, content, calls = parse_message(pieces, tools, thinking, moves, streams)
    return thought, content, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (HERMES, " Plain <tool text.\n", ("", " Plain <tool text.\n", [])),
        (HERMES, f"Let me see.\n\n{CALL}\n{CALL}{CALL}\n", ("", "Let me see.", [OSLO] * 3)),
        (HERMES, f"<think>\nOr {CALL}?\n</think>\n\n{CALL}", (f"Or {CALL}?", "", [OSLO])),
        (HERMES, f"{BROKEN}\n{CALL}", ("", BROKEN, [OSLO])),
        (HERMES, CALL[:40], ("", CALL[:40], [])),
        (HERMES, "<tool_call>[1]</tool_call>", ("", "<tool_call>[1]</tool_call>", [])),
        (HERMES, '<tool_call>{"name": "time"}</tool_call>', ("", "", [("time", {})])),
        (HERMES, f"{CALL}\n{CALL}\nDone.", ("", "\nDone.", [OSLO] * 2)),
        (
            HERMES,
            '<tool_call>{"name": "time", "arguments": "{}"}</tool_call>',
            ("", "", [("time", {})]),
        ),
        (HERMES, f"{UNKNOWN}\n{CALL}", ("", UNKNOWN, [OSLO])),
        (HERMES, CALL.replace(": ", ":").replace("Oslo", "\\u004fslo"), ("", "", [OSLO])),
        (
            HERMES,
            '<tool_call>{"name": "note", "arguments": {"text": "a\nb" }}</tool_call>',
            ("", "", [("note", {"text": "a\nb"})]),
        ),
        (HERMES, CALL.replace("}}", "}"), ("", CALL.replace("}}", "}"), [])),
        (HERMES, FLAT, ("", FLAT, [])),
        (HERMES, CALL.replace("2", "NaN"), ("", CALL.replace("2", "NaN"), [])),
        (HERMES, f"In <tool_call> tags:\n{CALL}", ("", "In <tool_call> tags:", [OSLO])),
        (HERMES, CALL.removesuffix("</tool_call>"), ("", "", [OSLO])),
        (HERMES, NO_TEXT, ("", NO_TEXT, [])),
        (HERMES, f"{QUOTING}\n{CALL}", ("", "", [("note", {"text": MARKS}), OSLO])),
        (HERMES, QUOTING[:-20], ("", QUOTING[:-20], [])),
        (HERMES, f"{UNESCAPED}{CALL}", ("", UNESCAPED, [OSLO])),
        (LLAMA3, f"{BARE}; {BARE}", ("", "", [OSLO] * 2)),
        (LLAMA3, '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
        (LLAMA3, f"Write {BARE}", ("", f"Write {BARE}", [])),
        (QWEN3_5, xml("weather", **OSLO[1]), ("", "", [OSLO])),
        (
            QWEN3_5,
            xml("note", text=" 1\n", code=12),
            ("", "", [("note", {"text": " 1\n", "code": "12"})]),
        ),
        (
            QWEN3_5,
            xml("note", text='"a"', code="12", place=json.dumps(OSLO[1])),
            ("", "", [("note", {"text": '"a"', "code": "12", "place": OSLO[1]})]),
        ),
        (QWEN3_5, xml("note", text="a")[:-30], ("", xml("note", text="a")[:-30], [])),
        (
            QWEN3_5,
            xml("note", text=MARKS, code=12) + xml("weather", **OSLO[1]),
            ("", "", [("note", {"text": MARKS, "code": "12"}), OSLO]),
        ),
        (QWEN3_5, UNCLOSED, ("", UNCLOSED, [])),
        (QWEN3_5, UNCLOSED + xml("weather", **OSLO[1]), ("", UNCLOSED, [OSLO])),
        (QWEN3_5, xml("launch", text=CALL), ("", xml("launch", text=CALL), [])),
        (QWEN3_5, LEFT_OPEN, ("", LEFT_OPEN, [])),
        (QWEN3_5, STRAY_TEXT, ("", STRAY_TEXT, [])),
        (QWEN3_5, CALL, ("", CALL, [])),
        (None, "<think>\nHm.\n</think>\n\nA <think> tag.", ("Hm.", "A <think> tag.", [])),
        (None, "<think>Cut short", ("Cut short", "", [])),
    ],
)
def test_an_answer_is_parted(form, text, expected, is_streamed):
    assert parse(text if is_streamed else [text], form, streams=is_streamed) == expected


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"$ref": "#/$defs/ten"}, "10", "10"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, '"Hi"', '"Hi"'),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": ["string", "integer"]}, "1e3", "1e3"),
        ({"type": "boolean"}, " TRUE", True),
        ({"type": "integer"}, "2026-01-15", "2026-01-15"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"$ref": "#/nowhere"}, "a", "a"),
        ({"anyOf": 3}, "1", 1),
    ],
)
def test_a_tagged_value_is_read_by_its_schema(schema, text, expected):
    parameters = {"properties": {"x": schema}, "$defs": {"ten": {"enum": ["10", "20"]}}}
    for streams in (False, True):
        message = parse_message(
            xml("f", x=text), Tools(QWEN3_5, {"f": parameters}), streams=streams
        )
        assert message == ("", "", [("f", json.dumps({"x": expected}))])


def test_a_tagged_value_is_typed_by_pattern_properties():
    parameters = {"patternProperties": {"^x": {"type": "string"}}}
    message = parse_message([xml("f", x="7")], Tools(QWEN3_5, {"f": parameters}))
    assert message == ("", "", [("f", '{"x": "7"}')])


@pytest.mark.parametrize("form", [HERMES, LLAMA3, QWEN3_5])
def test_arguments_are_given_as_they_are_written(form):
    arguments = {"place": OSLO[1], "text": f"{MARKS}\\\n}} é" * 5, "code": "12"}
    parser = MessageParser(Tools(form, {"note": NOTE}), Thinking.NONE, True, streams=True)
    pieces = [
        p for letter in form.render(Call("note", arguments)) for p in parser.feed(letter, False)
    ]
    pieces += parser.feed("", True)
    assert (pieces[0], pieces[-1]) == (Piece("call", "note"), Piece("whole"))
    texts = [piece.text for piece in pieces[1:-1]]
    assert "".join(texts) == json.dumps(arguments, ensure_ascii=False)
    assert max(map(len, texts)) < 40


@pytest.mark.parametrize(
    ("form", "start", "piece"),
    [
        (HERMES, '<tool_call>{"name": "note", "arguments": {"text": "', "</tool_call>"),
        (HERMES, "", "<tool_call>"),
        (QWEN3_5, "<tool_call><function=note><parameter=text>", "</parameter></tool_call>"),
        (QWEN3_5, "", "<tool_call><function=note>\n<parameter=text>\n</tool_call>"),
    ],
)
def test_an_answer_full_of_marks_is_read_only_a_few_times(monkeypatch, form, start, piece):
    lengths, read = [], form.parse
    monkeypatch.setattr(
        form, "parse", lambda text, tools: lengths.append(len(text)) or read(text, tools)
    )
    assert parse([start, *[piece] * 500], form) == ("", start + piece * 500, [])
    assert sum(lengths) < 4 * len(start + piece * 500)


def test_thinking_that_the_prompt_began():
    for start in ("", "<think>\n"):
        assert parse(f"{start}Hm.\n</think>\n\nYes.", None, Thinking.BEGUN) == ("Hm.", "Yes.", [])


def test_unless_it_is_moved_the_thinking_stays_in_the_content_and_holds_no_call():
    thought = f"<think>\n{CALL}\n</think>"
    assert parse(f"{thought}\n{CALL}", HERMES, moves=False) == ("", thought, [OSLO])
    assert parse(f"{thought}\nYes.", None, moves=False) == ("", f"{thought}\nYes.", [])


def test_only_the_first_call_counts_unless_they_may_be_parallel():
    for streams in (False, True):
        assert parse(CALL * 2, HERMES, streams=streams, is_parallel=False) == ("", "", [OSLO])


PARTS = [
    CALL,
    QUOTING,
    BARE,
    xml("note", text="a"),
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
]


@given(
    parts=st.lists(st.sampled_from([*PARTS, "\n", " ", "a", "<", "{"]), max_size=7),
    size=st.integers(1, 9),
    form=st.sampled_from([None, HERMES, LLAMA3, QWEN3_5]),
    thinking=st.sampled_from(Thinking),
    moves=st.booleans(),
)
def test_the_message_is_the_same_however_the_text_is_cut(parts, size, form, thinking, moves):
    text = "".join(parts)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    thought, content, calls = parse(pieces, form, thinking, moves, streams=True)
    assert (thought, content, calls) == parse([text], form, thinking, moves)
    assert calls or moves or content == text
