"""`/v1/responses` by the official client, with every reply held to that client's own types."""

import json
import time

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from specformer_jax.protocol.responses import ResponsesBody
from specformer_jax.sampling.grammar import GrammarError, Matcher
from tests.support.tools import ARGUMENTS, CALL, WEATHER

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]
THINKS = {"reasoning": {"effort": "low", "summary": "auto"}}


def whole(client, **body):
    reply = client.responses.with_raw_response.create(model="any", **body)
    return Response.model_validate_json(reply.text, strict=True)


def streamed(client, **body):
    raw = client.responses.create(model="any", stream=True, **body)
    events = [EVENT.validate_json(event.to_json(warnings=False), strict=True) for event in raw]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
    for index, item in enumerate(response.output):
        own = [e for e in events if getattr(e, "output_index", None) == index]
        assert own[0].item.id == item.id and {e.item_id for e in own[1:-1]} == {item.id}
        assert "".join(e.delta for e in own if e.type.endswith(".delta")) == text_of(item)
    return response


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else item.input


def output_of(response):
    return [(item.type, text_of(item)) for item in response.output]


def turns_of(**body):
    (prompt,) = ResponsesBody.from_values(body).prompts()
    return [(turn.role, turn.content, turn.details) for turn in prompt.messages]


either = pytest.mark.parametrize("respond", [whole, streamed])


@either
def test_an_answer_is_that_of_the_chat_route(client, respond):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    options = {"temperature": 0.7, "extra_body": {"seed": 5, "top_k": 30, "ignore_eos": True}}
    chat = client.chat.completions.create(model="a", messages=messages, max_tokens=9, **options)
    reply = respond(client, instructions="Be brief.", input="Hi", max_output_tokens=9, **options)
    assert reply.output_text == chat.choices[0].message.content
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (chat.usage.prompt_tokens, 9)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@either
def test_a_loop_sends_its_output_back_and_finds_it_cached(client, script, respond):
    script.answers += [f"Hm.</think>So:\n{CALL}", "</think>Rain."]
    items, options = [{"role": "user", "content": "Köln?"}], {"tools": TOOLS, **THINKS}
    options["extra_body"] = {"cache_salt": respond.__name__, "prompt_cache_key": "mine"}
    first = respond(client, input=items, **options)
    expected = [("reasoning", "Hm."), ("message", "So:"), ("function_call", ARGUMENTS)]
    assert (output_of(first), first.status) == (expected, "completed")
    assert first.usage.output_tokens_details.reasoning_tokens == len("Hm.</think>")
    assert first.usage.input_tokens_details.cached_tokens == 0
    assert script.requests[0].prompt_cache_key == "mine"
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "wet"}
    second = respond(client, input=[*items, *first.output, result], **options)
    assert f"assistant\nSo:\n{CALL}<|im_end|><|im_start|>tool\nwet" in script.prompt
    assert second.output_text == "Rain." and second.usage.input_tokens_details.cached_tokens == 32


def test_the_clients_helpers_get_typed_answers_and_growing_arguments(client, script):
    class Verdict(pydantic.BaseModel):
        is_wet: bool

    assert client.responses.parse(model="any", input="Hi", text_format=Verdict).output_parsed
    script.answers.append(f"{CALL}\n{CALL}")
    with client.responses.stream(model="any", input="Hi", tools=TOOLS) as stream:
        so_far = [e.snapshot for e in stream if e.type == "response.function_call_arguments.delta"]
        calls = stream.get_final_response().output
    assert len(so_far) > 10 and so_far.count(ARGUMENTS) == 2
    assert len({call.call_id for call in calls}) == 2


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "weather"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "weather"}],
        },
    ],
)
def test_a_call_can_be_forced(client, knows_tools, choice):
    reply = whole(client, input="Hi", tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    assert [json.loads(call.arguments).keys() for call in reply.output] == [{"city", "days"}]


@either
def test_custom_tools_and_namespaces_go_both_ways(client, script, respond):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    tools = [{"type": "namespace", "name": "fs", "description": "Files.", "tools": [patch]}]
    written = '<tool_call>\n{"name": "fs.patch", "arguments": {"input": "a\\n\\"b"}}\n</tool_call>'
    script.answers += [written, written[:-17]]
    (call,) = respond(client, input="Hi", tools=tools).output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "fs", "patch")
    assert call.input == 'a\n"b'
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}
    broken = respond(client, input=[call, result], tools=tools)
    assert written in script.prompt and output_of(broken) == [("message", written[:-17])]


def test_a_streamed_call_that_is_cut_short_is_incomplete(client, script):
    script.answers.append(CALL)
    reply = streamed(client, input="Hi", tools=TOOLS, max_output_tokens=55)
    assert reply.status == reply.output[0].status == "incomplete"


def test_a_capped_request_still_answers_unless_it_lifts_the_budget(client, knows_tools):
    options = {"input": "Hi", "max_output_tokens": 48, **THINKS}
    letters = {"logit_bias": {"97": 100}}
    reply = whole(client, **options, extra_body=letters)
    assert output_of(reply) == [("reasoning", "a" * 36), ("message", "aaa")]
    reply = whole(client, **options, extra_body={**letters, "thinking_token_budget": -1})
    assert output_of(reply) == [("reasoning", "a" * 48)]


def test_codexs_items_become_turns_that_templates_take():
    def message(role, kind, text):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    def call(name):
        return {"type": "function_call", "call_id": name, "name": name, "arguments": "{}"}

    thought = {"type": "reasoning", "summary": [], "encrypted_content": None}
    picture = [{"type": "input_image", "image_url": "data:image/png;base64,"}]
    items = [
        message("developer", "input_text", "Sandbox."),
        message("user", "input_text", "Place."),
        message("user", "input_text", "Task."),
        {**thought, "content": [{"type": "reasoning_text", "text": "Hm."}]},
        message("assistant", "output_text", "Looking."),
        call("a"),
        call("b"),
        {"type": "function_call_output", "call_id": "b", "output": picture},
        {"type": "function_call_output", "call_id": "a", "output": "A"},
        message("developer", "input_text", "New rules."),
    ]
    calls = [{"id": n, "type": "function", "function": {"name": n, "arguments": {}}} for n in "ab"]
    extras = {"store": False, "include": ["reasoning.encrypted_content"], "reasoning": None}
    assert turns_of(instructions="Rules.", input=items, client_metadata={}, **extras) == [
        ("system", "Rules.\n\nSandbox.", {}),
        ("user", "Place.\n\nTask.", {}),
        ("assistant", "Looking.", {"reasoning_content": "Hm.", "tool_calls": calls}),
        ("tool", "A", {"tool_call_id": "a"}),
        ("tool", "[input_image: left out, since you read only text]", {"tool_call_id": "b"}),
        ("user", "New rules.", {}),
    ]


@pytest.mark.parametrize(
    ("param", "value", "words"),
    [
        ("previous_response_id", "resp_1", "Use 'input'"),
        ("conversation", "conv_1", "Use 'input'"),
        ("background", True, "not supported"),
        ("include", ["message.output_text.logprobs"], "log probabilities"),
        ("tools", [*TOOLS, {"type": "web_search"}], "tools[1].type': This server has no built-in"),
        ("tools", [{"type": "namespace", "name": "a", "tools": [{}]}], "tools[0].tools[0].name"),
        ("tool_choice", {"type": "file_search"}, "'file_search'"),
        ("tool_choice", {"type": "function", "name": "launch"}, "lacks"),
        ("input", [], "at least 1"),
        ("input", [{"id": "msg_1"}], "'item_reference'"),
        ("input", [{"type": ["message"]}], "input[0].type"),
        ("input", [{"role": "user", "content": [{"type": "input_file"}]}], "'input_file'"),
        ("input", "a" * 300, "maximum context length"),
        ("text", {"format": {"type": "json_schema", "schema": {"type": "text"}}}, "'text.format'"),
        ("reasoning", {"effort": "great"}, "'reasoning.effort'"),
        ("max_output_tokens", 0, "greater"),
        ("temperature", 3, "less"),
        ("chat_template_kwargs", {"tools": TOOLS}, "as 'tools'"),
        ("n", 2, "1"),
    ],
)
def test_a_refusal_names_this_apis_own_field(client, knows_tools, param, value, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        whole(client, input="Hi", stream=True, extra_body={param: value})
    assert refusal.value.param == param and words in refusal.value.body["message"]


def test_a_waiting_stream_shows_life_and_a_failed_one_says_so(client, script, monkeypatch):
    def fail_slowly(*_):
        time.sleep(0.1)
        raise GrammarError("it broke")

    monkeypatch.setattr("specformer_jax.serve.blocks.SECONDS_BETWEEN_PINGS", 0.001)
    monkeypatch.setattr(Matcher, "fill_masks", fail_slowly)
    script.answers.append("Never.")
    *events, last = client.responses.create(model="any", input="Hi", stream=True)
    assert [event.type for event in events].count("response.in_progress") > 1
    assert EVENT.validate_json(last.to_json(), strict=True).type == "response.failed"
    assert "it broke" in last.response.error.message
