import json

import numpy as np
import pytest
import tokenizers

from specformer_jax import SpecformerError
from specformer_jax.sampling.answer_grammar import answer_grammar
from specformer_jax.sampling.grammar import GrammarCompiler, Matcher
from specformer_jax.tokenizer.thinking import Thinking
from specformer_jax.tokenizer.tokenizer import Tokenizer
from specformer_jax.tokenizer.tool_calls import Tools
from specformer_jax.tokenizer.tool_formats import HERMES, LLAMA3, QWEN3_5
from tests.support.checkpoints import TURN_END
from tests.support.tools import DROPPING_TEMPLATE, NOTE, WEATHER, with_template

OSLO = '{"city": "Oslo", "days": 2}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
BARE = f'{{"name": "weather", "parameters": {OSLO}}}'
XML = (
    "<tool_call>\n<function=note>\n<parameter=text>\nTwo\nlines\n</parameter>\n"
    f"<parameter=place>\n{OSLO}\n</parameter>\n</function>\n</tool_call>"
)
SCHEMAS = {"weather": WEATHER, "note": NOTE}


@pytest.fixture(scope="module", params=["marks are text", "marks are tokens"])
def tokenizer(request, tiny_model):
    plain = Tokenizer.load(tiny_model)
    backend = tokenizers.Tokenizer.from_str(plain.as_json())
    if request.param == "marks are tokens":
        backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return Tokenizer(backend, plain._description, {})


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, 320, [TURN_END])


def allows(grammar, tokenizer, text):
    """By the masks along a chain of drafts, which must be those of one token at a time."""
    tokens = tokenizer.encode(text)
    masks, answer = np.zeros((len(tokens) + 1, 10), np.uint32), []
    drafting, stepping = Matcher(grammar, []), Matcher(grammar, answer)
    for _ in range(2):  # The first walk must leave no trace.
        allowed = drafting.fill_masks(tokens, masks)
    for mask, token in zip(masks[: allowed + 1], [*tokens, TURN_END], strict=False):
        stepping.fill_masks([], alone := np.zeros((1, 10), np.uint32))
        assert (alone == mask).all()
        if not mask[token // 32] >> token % 32 & 1:
            return False
        answer.append(token)
    return True


@pytest.mark.parametrize(
    ("thinking", "schema", "tools", "good", "bad"),
    [
        (
            Thinking.NONE,
            WEATHER,
            None,
            [OSLO],
            [OSLO[:-1], OSLO.replace("2", "0"), f"<think></think>{OSLO}"],
        ),
        (
            Thinking.OPTIONAL,
            WEATHER,
            None,
            [OSLO, f"<think>\n{{ é\n</think>\n\n{OSLO}"],
            ["<think>a", f"a{OSLO}"],
        ),
        (Thinking.BEGUN, {}, None, ["a</think>1", "</think>\n[]"], ["1", "</think>a</think>1"]),
        (
            Thinking.OPTIONAL,
            None,
            Tools(HERMES, SCHEMAS, True),
            [CALL, f"<think></think>\n{CALL}\n{CALL}"],
            ["No.", CALL.replace("weather", "time")],
        ),
        (Thinking.NONE, None, Tools(HERMES, SCHEMAS, True, False), [CALL], [f"{CALL}\n{CALL}"]),
        (
            Thinking.NONE,
            None,
            Tools(HERMES, SCHEMAS),
            ["No.", CALL, f"So:\n{CALL}"],
            [CALL.replace("2", "0")],
        ),
        (
            Thinking.OPTIONAL,
            None,
            Tools(HERMES, SCHEMAS),
            ["No.", "<think>a</think>\nNo.", f"<think>a</think>\n\n{CALL}"],
            [CALL.replace("2", "0")],
        ),
        (Thinking.NONE, {"type": "integer"}, Tools(HERMES, SCHEMAS), ["7", CALL], ["No."]),
        (Thinking.NONE, None, Tools(LLAMA3, SCHEMAS, True), [BARE, f"{BARE}; {BARE}"], [OSLO]),
        (Thinking.NONE, None, Tools(LLAMA3, SCHEMAS), [BARE, "No."], [OSLO]),
        (
            Thinking.NONE,
            None,
            Tools(QWEN3_5, SCHEMAS, True),
            [XML, f"{XML}\n{XML}"],
            [XML.replace("Oslo", "Rome"), XML.replace("=text", "=code")],
        ),
    ],
)
def test_what_a_grammar_allows(compiler, tokenizer, thinking, schema, tools, good, bad):
    grammar = answer_grammar(compiler, thinking, schema, tools)
    assert [text for text in good + bad if allows(grammar, tokenizer, text)] == good


@pytest.mark.parametrize(
    ("drafts", "fitted"),
    [("lo", 'lo", "days": '), ('lo"}', 'lo", "days": '), ('lo", "days": 1}!', 'lo", "days": 1}')],
)
def test_drafts_are_cut_where_they_break_and_get_what_is_forced(
    compiler, tokenizer, drafts, fitted
):
    grammar = answer_grammar(compiler, Thinking.NONE, WEATHER)
    matcher = Matcher(grammar, tokenizer.encode('{"city": "Os'))
    for _ in range(2):
        assert tokenizer.decode(matcher.fit_drafts(tokenizer.encode(drafts))) == fitted


def test_a_rejected_draft_does_not_lend_its_mask_to_the_answer(compiler, tokenizer):
    number = {"type": "integer"}
    pair = {"type": "array", "prefixItems": [{"const": 1}, number], "minItems": 2, "maxItems": 2}
    triple = {"type": "array", "prefixItems": [{"const": 2}, number, number], "minItems": 3}
    grammar = answer_grammar(compiler, Thinking.NONE, {"anyOf": [pair, triple]})
    matcher, masks = Matcher(grammar, answer := []), np.zeros((6, 10), np.uint32)
    assert matcher.fill_masks(tokenizer.encode("[1, 7"), masks) == 5
    answer += tokenizer.encode("[2, 7")
    matcher.fill_masks([], masks)
    allowed = np.unpackbits(masks[0].view(np.uint8), bitorder="little").nonzero()[0]
    assert tokenizer.decode(allowed) == ",0123456789"


def test_names_and_values_stay_text_in_the_grammar(compiler, tokenizer):
    name, value = 'a" | /.*/ "\\', '}\nstart: "x" //\u2028😀'
    schema = {"properties": {name: {"type": "string", "enum": [value]}}, "required": [name]}
    arguments = json.dumps({"name": name, "parameters": {name: value}}, ensure_ascii=False)
    tags = f"<function={name}>\n<parameter={name}>\n{value}\n</parameter>\n</function>"
    for form, text in ((LLAMA3, arguments), (QWEN3_5, f"<tool_call>\n{tags}\n</tool_call>")):
        grammar = answer_grammar(compiler, Thinking.NONE, None, Tools(form, {name: schema}, True))
        assert allows(grammar, tokenizer, text) and not allows(grammar, tokenizer, "x")


def chained(length):
    links = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {}}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "text"},
        {"required": "name"},
        {"type": "array", "uniqueItems": True},
        {"type": "string", "pattern": "("},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"$ref": "#/$defs/absent"},
        {"$ref": "other.json"},
        {"const": float("nan")},
        {"const": {1, 2}},
        {"enum": list(range(100_000))},
        nested(300),
        chained(4000),
        {"$ref": "#"},
        {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
    ],
    ids=lambda schema: str(schema)[:30],
)
def test_a_schema_that_is_invalid_unsupported_or_too_large_is_refused(compiler, schema):
    with pytest.raises(SpecformerError, match="The schema cannot be enforced") as refusal:
        answer_grammar(compiler, Thinking.NONE, schema)
    assert len(str(refusal.value)) < 400 and "rule_" not in str(refusal.value)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("", Thinking.OPTIONAL),
        ("<think>\n", Thinking.BEGUN),
        ("<think>\n\n</think>\n", Thinking.NONE),
    ],
)
def test_only_the_last_turn_says_whether_thinking_has_begun(tokenizer, ending, expected):
    prompt = tokenizer.encode(f"What is <think>?<|im_end|><|im_start|>assistant\n{ending}")
    assert Thinking.after(prompt, with_template(tokenizer, DROPPING_TEMPLATE)) is expected
    assert Thinking.after(prompt, tokenizer) is Thinking.NONE
