"""`/v1/messages` by the official client, with every reply held to that client's own types."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from specformer_jax.protocol.anthropic import MessagesBody
from tests.support.server import API_KEY, connect_anthropic
from tests.support.tools import ARGUMENTS, CALL, WEATHER

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": "weather", "input_schema": WEATHER}]


@pytest.fixture(scope="module")
def messages(client):
    with connect_anthropic(client) as own:
        yield own.messages


def whole(api, messages=HELLO, max_tokens=200, **body):
    reply = api.with_raw_response.create(
        model="a", messages=messages, max_tokens=max_tokens, **body
    )
    return Message.model_validate_json(reply.text(), strict=True)


def streamed(api, messages=HELLO, max_tokens=200, **body):
    with api.stream(model="a", messages=messages, max_tokens=max_tokens, **body) as stream:
        events = [event for event in stream if event.type.startswith(("message_", "content_"))]
        message = stream.get_final_message()
    for event in events:
        EVENT.validate_json(event.to_json(warnings=False), strict=True)
    borders = [(e.type, e.index) for e in events[1:-2] if e.type != "content_block_delta"]
    steps, count = ("content_block_start", "content_block_stop"), len(message.content)
    assert borders == [(step, index) for index in range(count) for step in steps]
    return message


def prompt_of(**body):
    return MessagesBody.from_values(body).prompts()[0]


either = pytest.mark.parametrize("respond", [whole, streamed])


@either
def test_an_answer_is_that_of_the_chat_route(client, messages, respond):
    options = {"max_tokens": 9, "extra_body": {"seed": 5, "temperature": 0.7, "ignore_eos": True}}
    turns = [{"role": "system", "content": "Be brief."}, *HELLO]
    chat = client.chat.completions.create(model="a", messages=turns, **options)
    reply = respond(messages, system="Be brief.", **options)
    assert [block.text for block in reply.content] == [chat.choices[0].message.content]
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 9)
    counted = messages.count_tokens(model="a", system="Be brief.", messages=HELLO).input_tokens
    prompt = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert counted == prompt == chat.usage.prompt_tokens


@either
def test_a_loop_sends_its_blocks_back_and_finds_them_cached(messages, script, respond):
    script.answers += [f"Hm.</think>So:\n{CALL}", "</think>Rain."]
    options = {"tools": TOOLS, "thinking": {"type": "adaptive"}}
    options["extra_body"] = {"cache_salt": f"messages {respond.__name__}"}
    first = respond(messages, **options)
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.input) == ("Hm.", "So:", json.loads(ARGUMENTS))
    assert thought.signature and first.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "wet"}
    turns = [*HELLO, {"role": "assistant", "content": first.content}]
    turns.append({"role": "user", "content": [result]})
    second = respond(messages, turns, **options)
    assert f"assistant\nSo:\n{CALL}<|im_end|><|im_start|>tool\nwet" in script.prompt
    assert (second.content[0].text, second.stop_reason) == ("Rain.", "end_turn")
    counted = messages.count_tokens(model="a", messages=turns, **options).input_tokens
    assert (second.usage.cache_read_input_tokens, second.usage.input_tokens) == (32, counted - 32)


@either
def test_the_stop_sequence_is_named(messages, script, respond):
    script.answers.append("One, two. Three")
    reply = respond(messages, stop_sequences=["Three", ". "])
    assert (reply.content[0].text, reply.stop_reason) == ("One, two", "stop_sequence")
    assert reply.stop_sequence == ". "


def test_a_cap_beyond_the_context_is_taken_as_far_as_it_goes(messages):
    turns = [{"role": "user", "content": "a" * 270}]
    reply = streamed(messages, turns, 32000, extra_body={"ignore_eos": True})
    assert reply.stop_reason == "model_context_window_exceeded"


def test_the_model_thinks_only_if_asked_and_within_its_budget(messages, knows_tools):
    letters = {"max_tokens": 20, "extra_body": {"logit_bias": {"97": 100}}}
    assert [block.type for block in whole(messages, **letters).content] == ["text"]
    reply = whole(messages, thinking={"type": "enabled", "budget_tokens": 4}, **letters)
    assert (reply.content[0].thinking, reply.content[1].text) == ("aaaa", "a" * 7)
    assert reply.usage.output_tokens_details.thinking_tokens == len("aaaa\n</think>")


def test_a_schema_and_a_forced_call_are_enforced(messages, knows_tools):
    class Verdict(pydantic.BaseModel):
        is_wet: bool

    reply = messages.parse(model="a", messages=HELLO, max_tokens=30, output_format=Verdict)
    assert isinstance(reply.parsed_output, Verdict)
    for choice in (
        {"type": "any", "disable_parallel_tool_use": True},
        {"type": "tool", **TOOLS[0]},
    ):
        (call,) = streamed(messages, tools=TOOLS, tool_choice=choice).content
        assert call.input.keys() == {"city", "days"}


def test_a_last_assistant_turn_is_continued(messages, script):
    whole(messages, [*HELLO, {"role": "assistant", "content": "It is"}], max_tokens=1)
    assert script.prompt.endswith("assistant\nIt is")


def test_no_client_is_led_to_run_a_broken_call(messages, script):
    script.answers += [CALL, CALL.replace("}}", "}"), CALL.replace("}}", "}")]
    assert streamed(messages, tools=TOOLS, max_tokens=55).stop_reason == "max_tokens"
    with pytest.raises(anthropic.APIStatusError, match="malformed tool call"):
        streamed(messages, tools=TOOLS)
    assert [block.type for block in whole(messages, tools=TOOLS).content] == ["text"]


def test_claude_codes_requests_grow_only_at_their_end():
    def request(number, turns):
        system = [f"x-anthropic-billing-header: cc_version=2; cch={number};", "Rules."]
        return prompt_of(
            system=[{"type": "text", "text": x, "cache_control": {}} for x in system],
            messages=turns,
            thinking={"type": "adaptive", "display": "omitted"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ).messages

    start = [*HELLO, {"role": "system", "content": "Skills."}]
    call = {"type": "tool_use", "id": "1", "name": "Read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": "No file."}
    reference = {"type": "tool_reference", "tool_name": "Grep"}
    found = {"type": "tool_result", "tool_use_id": "2", "content": [reference]}
    more = [
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]},
        {"role": "user", "content": [result, found, {"type": "text", "text": "Go on."}]},
        {"role": "system", "content": "9 tokens left."},
    ]
    first, second = request(1, start), request(2, start + more)
    assert second[:2] == first
    assert [(turn.role, turn.content) for turn in second] == [
        ("system", "Rules."),
        ("user", "Hi\n\nSkills."),
        ("assistant", ""),
        ("tool", "Error: No file."),
        ("tool", "You can now call Grep."),
        ("user", "Go on.\n\n9 tokens left."),
    ]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "'web_search_20250305'"),
        ({"tools": [{"name": "f"}]}, "'tools[0].input_schema'"),
        ({"mcp_servers": [{}]}, "'mcp_servers'"),
        ({"tool_choice": {"type": "tool"}}, "'tool_choice'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image' is not"),
        ({"messages": [{"role": "user", "content": []}]}, "'messages'"),
        ({"messages": [{"role": "user", "content": "a" * 300}]}, "prompt is too long"),
        ({"stop_sequences": [1]}, "'stop_sequences[0]'"),
        ({"output_format": {"type": "json_schema", "schema": {"type": "text"}}}, "output_config"),
    ],
)
def test_a_refusal_has_this_apis_form(messages, knows_tools, body, words):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        streamed(messages, extra_body=body)
    error = ErrorResponse.model_validate(refusal.value.body, strict=True).error
    assert error.type == "invalid_request_error" and words in error.message


def test_the_tool_runner_learns_that_no_thread_is_kept(client, script):
    @anthropic.beta_tool
    def weather(city: str, days: int) -> str:
        return "wet"

    script.answers += [CALL, "Rain."]
    with connect_anthropic(client) as own:
        body = {"model": "a", "messages": HELLO, "max_tokens": 99, "tools": [weather]}
        assert own.beta.messages.tool_runner(**body).until_done().content[0].text == "Rain."
    assert "user\nHi" in script.prompt and "tool\nwet" in script.prompt


def test_the_key_may_come_in_either_header(client):
    with connect_anthropic(client, api_key=None, auth_token=API_KEY) as bearer:
        assert bearer.beta.messages.count_tokens(model="a", messages=HELLO).input_tokens
    wrong = connect_anthropic(client, api_key="wrong")
    with wrong, pytest.raises(anthropic.AuthenticationError) as refusal:
        wrong.messages.count_tokens(model="a", messages=HELLO)
    assert refusal.value.body["error"]["type"] == "authentication_error"
