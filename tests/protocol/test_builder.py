"""A request means the same as a server's body, a line of a batch file and a record."""

import functools
import json
from dataclasses import replace

import pytest

from specformer_jax import Sampling, SpecformerError
from specformer_jax.datasets.records import parse_record
from specformer_jax.models.families.registry import read_model_config
from specformer_jax.protocol.builder import RequestBuilder
from specformer_jax.protocol.model_defaults import serving_defaults
from specformer_jax.protocol.schema import ChatBody
from specformer_jax.sampling.grammar import GrammarCompiler
from specformer_jax.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import CHATML
from tests.support.tools import DROPPING_TEMPLATE, QWEN3_5_TEMPLATE, TOOLS, WEATHER, with_template

HI = {"role": "user", "content": "Hi"}
SAID = {"role": "assistant", "content": "Hello"}
TEMPLATE = DROPPING_TEMPLATE.replace(
    "{{ message.content }}", "{{ message.name }}{{ message.reasoning }}{{ message.content }}"
)
DEFAULTS = Sampling(seed=0)
STRICT = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
TIME_CALL = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def builder(tiny_model):
    tokenizer, config = (
        with_template(Tokenizer.load(tiny_model), TEMPLATE),
        read_model_config(tiny_model),
    )
    compiler = GrammarCompiler(tokenizer, config.vocab_size, config.end_tokens)
    return RequestBuilder(tokenizer, config, 500, lambda: compiler)


def from_body(builder, body, defaults=DEFAULTS):
    [prompt] = ChatBody.from_values(body).prompts()
    return builder.build(prompt, defaults)


def from_line(builder, body):
    return builder.build(parse_record({"body": body}, "Line 1"), DEFAULTS)


def from_record(builder, body):
    return builder.build(parse_record(body, "Row 1"), DEFAULTS)


def prompt_of(builder, request):
    return builder.tokenizer.decode(request.prompt, with_special=True)


def allows(request, text):
    return request.grammar.start.deep_copy().consume_tokens(list(text.encode()))


def schema_format(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **more}}


def allowing(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.fixture(params=[from_body, from_line, from_record])
def build(request, builder):
    return lambda messages=(HI,), **body: request.param(builder, {"messages": [*messages], **body})


def test_every_setting_reaches_the_sampling(build):
    same = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": -5, "stop": "\n"}
    same |= {"repetition_penalty": 1.1, "frequency_penalty": 1, "presence_penalty": -1}
    same |= {"min_tokens": 2, "ignore_eos": True}
    request = build(
        **same, max_tokens=9, logit_bias={"7": 2}, logprobs=True, top_logprobs=2, cache_salt="1"
    )
    assert request.sampling == Sampling(9, **same, logit_bias={7: 2}, logprobs=2)
    assert request.cache_salt == "1"


def test_a_whole_number_may_have_a_point(build):
    request = build(top_k=40.0, max_tokens=9.0, seed=1.0, temperature=1.0)
    assert request.sampling == Sampling(9, 1.0, top_k=40, seed=1)
    with pytest.raises(SpecformerError, match="top_k"):
        build(top_k=40.5)


def test_a_record_that_asks_for_text_is_free_of_the_jobs_schema(builder):
    prompt = parse_record({"prompt": "Hi", "response_format": {"type": "text"}}, "Row 1")
    assert builder.build(prompt, Sampling(json_schema=WEATHER)).grammar is None


def test_an_earlier_refusal_is_the_text_of_its_turn(build):
    refusal = {**SAID, "content": [{"type": "refusal", "refusal": SAID["content"]}]}
    assert build([HI, refusal, HI]).prompt == build([HI, SAID, HI]).prompt


def test_a_tool_in_tags_passes_over_only_the_patterns_that_cannot_be_enforced(builder):
    builder = replace(builder, tokenizer=with_template(builder.tokenizer, QWEN3_5_TEMPLATE))

    def forced(pattern, strict=False):
        schema = {"properties": {"x": {"type": "string", "pattern": pattern}}}
        tool = {"name": "f", "parameters": schema, "strict": strict}
        return from_body(builder, {"messages": [HI], "tools": [tool], "tool_choice": "required"})

    call = "</think><tool_call>\n<function=f>\n<parameter=x>\nb\n</parameter>\n"
    assert allows(forced("^(?!a)"), call) and not allows(forced(r"^\(?!a"), call)
    with pytest.raises(SpecformerError, match="cannot be enforced"):
        forced("^(?!a)", strict=True)


def test_a_messages_other_keys_and_the_effort_reach_the_template(build, builder):
    messages = [{**HI, "name": "Ann"}, {**SAID, "reasoning": "Hm.", "annotations": []}, HI]
    prompt = prompt_of(builder, build(messages, reasoning_effort="low"))
    assert "AnnHi" in prompt and "Hm.Hello" in prompt and prompt.endswith("\n<think>")


@pytest.mark.parametrize("build_it", [from_body, from_line])
@pytest.mark.parametrize("role", ["system", "developer", "assistant"])
def test_the_template_decides_on_the_last_turn(builder, build_it, role):
    request = build_it(builder, {"messages": [HI, {"role": role, "content": "Last"}]})
    assert "Last<|im_end|><|im_start|>assistant\n" in prompt_of(builder, request)


def test_a_system_and_a_developer_turn_are_joined_for_a_template_that_takes_one(builder):
    alternates = "{{ raise_exception('Alternate.') if messages[1].role != 'user' }}" + CHATML
    own = replace(builder, tokenizer=with_template(builder.tokenizer, alternates))
    turns = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, HI]
    for build_it in (from_body, from_line, from_record):
        assert "system\nA\n\nB<|im_end|>" in prompt_of(own, build_it(own, {"messages": turns}))


def test_only_strict_tools_are_enforced_unasked(build):
    assert build(tools=TOOLS).grammar is None
    request = build(tools=STRICT)
    assert allows(request, "Any text") and not allows(request, TIME_CALL)


def test_beside_a_schema_a_tool_may_still_be_called(build):
    request = build(tools=TOOLS, response_format=schema_format({"const": 1}))
    assert allows(request, "1") and allows(request, TIME_CALL) and not allows(request, "2")


def test_the_model_sees_only_the_tools_that_it_may_call(build, builder):
    assert "weather" not in prompt_of(builder, build(tools=TOOLS, tool_choice="none"))
    free = build(tools=TOOLS, tool_choice=allowing("auto", "time"))
    forced = build(tools=TOOLS, tool_choice=allowing("required", "time"))
    assert free.prompt == forced.prompt == build(tools=TOOLS[1:]).prompt
    assert (list(free.tools.parameters), free.grammar) == (["time"], None)
    assert allows(forced, TIME_CALL) and not allows(forced, "Any text")


@pytest.mark.parametrize(
    ("schema", "fitting"),
    [
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, '{"a": 1}'),
        ({"type": "array", "uniqueItems": True}, "[1, 2]"),
        ({"oneOf": [WEATHER, {"type": "object"}]}, '{"a": 1}'),
        ({"type": "string", "format": "path"}, '"a"'),
        ({"type": "array", "items": {"type": "string", "pattern": r"^(?!\.)[a.]+$"}}, '["a"]'),
        ({"type": "string", "pattern": r"^(a)\1$"}, '"aa"'),
    ],
)
def test_a_schema_that_is_not_strict_passes_over_what_cannot_be_enforced(build, schema, fitting):
    request = build(response_format=schema_format(schema, strict=False))
    assert allows(request, fitting) and not allows(request, "1")
    with pytest.raises(SpecformerError, match="cannot be enforced"):
        build(response_format=schema_format(schema, strict=True))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stop_token_ids", [1]),
        ("guided_choice", ["a"]),
        ("structured_outputs", {"regex": "a"}),
        ("repeat_penalty", 1.1),
        ("grammar", 'root ::= "a"'),
        ("bad_words", ["a"]),
        ("mirostat", 2),
        ("add_special_tokens", True),
        ("echo", True),
        ("temperature", 2.5),
        ("logit_bias", {"a": 1}),
        ("tool_choice", allowing("auto", "missing")),
        ("tool_choice", {"type": "function"}),
        ("response_format", {"type": "xml"}),
        ("reasoning_effort", "great"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(build, name, value):
    with pytest.raises(SpecformerError, match=f"Invalid '{name}"):
        build(**{name: value})


@pytest.mark.parametrize("build_it", [from_body, from_line, from_record])
def test_tools_that_the_template_ignores_are_refused(builder, build_it):
    plain = replace(builder, tokenizer=with_template(builder.tokenizer, CHATML))
    with pytest.raises(SpecformerError, match="ignores tools"):
        build_it(plain, {"messages": [HI], "tools": TOOLS})


def test_an_unknown_form_of_call_matters_only_where_calls_are_read_or_enforced(builder):
    other = replace(
        builder, tokenizer=with_template(builder.tokenizer, "{{ (tools or []) | length }}" + CHATML)
    )
    assert prompt_of(other, from_record(other, {"messages": [HI], "tools": TOOLS}))[0] == "2"
    for own, tools in [(replace(other, parses_calls=True), TOOLS), (other, STRICT)]:
        with pytest.raises(SpecformerError, match="unknown form"):
            from_record(own, {"messages": [HI], "tools": tools})


def test_a_seed_of_minus_one_is_no_seed(builder):
    build = functools.partial(from_body, builder, {"messages": [HI], "seed": -1}, Sampling())
    assert build().sampling.seed != build().sampling.seed


def test_the_models_settings_fill_what_a_request_leaves_out(builder, tmp_path):
    assert serving_defaults(tmp_path, 99) == Sampling(99, temperature=1)
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps({"temperature": 0.6, "top_p": 0.95, "top_k": -1, "min_p": None}))
    request = from_body(builder, {"messages": [HI], "top_p": 1}, serving_defaults(tmp_path, 99))
    assert (request.sampling.temperature, request.sampling.top_p) == (0.6, 1)
    path.write_text('{"top_p": 95}')
    with pytest.raises(SpecformerError, match=r"generation_config\.json: Invalid 'top_p'"):
        serving_defaults(tmp_path, 99)
