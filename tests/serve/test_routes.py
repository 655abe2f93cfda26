import json
import re

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from specformer_jax import Sampling
from specformer_jax.protocol.unsupported import UNSUPPORTED
from specformer_jax.serve.access import Access
from specformer_jax.serve.engine_thread import EngineThread
from specformer_jax.serve.replies import ReplyOptions
from tests.support.checkpoints import TURN_END
from tests.support.server import connect, fetch, read_metrics, running

HELLO = [{"role": "user", "content": "Hello there"}]


def chat(client, messages=HELLO, **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


def test_a_chat_answer_has_the_official_shape_and_the_engines_text(client, offline):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "One"},
        {"role": "assistant", "content": "Two", "refusal": None, "tool_calls": []},
        {"role": "user", "content": [{"type": "text", "text": "Three"}]},
    ]
    extras = {"top_k": 30, "min_p": 0.02, "repetition_penalty": 1.3}
    options = {"temperature": 0.7, "top_p": 0.9, "seed": 5}
    reply = chat(client, messages, n=3, max_completion_tokens=40, extra_body=extras, **options)
    expected = offline.generate([messages] * 3, Sampling(40, **options, **extras))

    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
        (i, answer.text, answer.finish_reason) for i, answer in enumerate(expected)
    ]
    written = sum(len(answer.token_ids) for answer in expected)
    usage, drafts = reply.usage, reply.usage.completion_tokens_details
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected[0].prompt_tokens, written)
    assert usage.total_tokens == usage.prompt_tokens + written
    assert drafts.accepted_prediction_tokens < written and drafts.rejected_prediction_tokens > 0


def test_a_stream_adds_up_to_the_whole_answer_and_ends_with_its_usage(client):
    options = {"n": 2, "seed": 1, "max_tokens": 80}
    whole = chat(client, **options)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    for chunk in (*chunks, last):
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [part.finish_reason for part in own if part.finish_reason] == [choice.finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in (*chunks, last)}) == 1


def test_a_hit_counts_whole_pages_and_only_under_the_same_salt(client):
    def cached(prompt, **salt):
        reply = client.completions.create(model="", prompt=prompt, max_tokens=1, extra_body=salt)
        return reply.usage.prompt_tokens_details.cached_tokens

    secret = list(range(40, 120))
    assert [cached(secret, cache_salt="a") for _ in range(2)] == [0, 64]
    assert [cached(secret, cache_salt="b"), cached(secret)] == [0, 0]
    assert {cached([*secret[:right], 35], cache_salt="a") for right in range(33, 65)} == {32}


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("ab", ["ab"]), (["ab", "c"], ["ab", "c"]), ([97, 98], ["ab"]), ([[97], [99]], ["a", "c"])],
)
def test_completions_read_every_form_of_prompt_raw(client, offline, prompt, prompts):
    options = {"model": "any", "prompt": prompt, "n": 2, "seed": 9}
    reply = client.completions.create(**options)
    Completion.model_validate(reply.to_dict(), strict=True)
    # OpenAI's defaults: 16 tokens at temperature 1.
    twice = [text for text in prompts for _ in range(2)]
    expected = [a.text for a in offline.generate(twice, Sampling(16, 1.0, seed=9), raw=True)]
    assert [choice.text for choice in reply.choices] == expected
    assert reply.usage.prompt_tokens == len("".join(prompts))
    streamed = [""] * len(twice)
    for chunk in client.completions.create(stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_a_stop_string_is_never_sent(client):
    text = chat(client, temperature=0, max_tokens=20).choices[0].message.content
    stop = text[8:11]
    parts = [chunk.choices[0] for chunk in chat(client, temperature=0, stop=stop, stream=True)]
    assert "".join(part.delta.content or "" for part in parts) == text[: text.index(stop)]
    assert parts[-1].finish_reason == "stop"


def test_the_role_comes_with_the_first_token(client):
    first, last = chat(client, temperature=0, max_tokens=1, stream=True)
    assert first.choices[0].delta.role == "assistant" and first.choices[0].delta.content
    assert last.choices[0].finish_reason == "length"


def test_a_stream_ends_with_done(client):
    text = fetch(client, "/v1/completions", b'{"prompt": "a", "stream": true}')[1]
    assert text.endswith("\n\ndata: [DONE]\n\n")


def test_answers_without_a_seed_vary(client):
    assert len({chat(client, max_tokens=20).choices[0].message.content for _ in range(4)}) > 1


def test_an_answer_ends_where_the_context_does(client):
    reply = client.completions.create(model="any", prompt="a" * 298, max_tokens=10**20, seed=0)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (300, "length")


def test_values_that_ask_for_nothing_are_accepted(client):
    neutral = {name: field.neutral[0] for name, field in UNSUPPORTED.items() if field.neutral}
    neutral["add_special_tokens"] = False
    extras = {**neutral, "user": "u", "audio": None, "top_k": -1, "stop": None, "n": None}
    plain, dressed = (chat(client, seed=2, max_tokens=9, extra_body=e) for e in ({}, extras))
    assert plain.choices == dressed.choices


def test_an_unknown_field_is_ignored_and_logged_once(client, caplog):
    extras = {"verbosity": "low", "keep_alive": "5m", "cache_prompt": True, "chat_id": "a"}
    replies = [chat(client, seed=2, max_tokens=9, extra_body=e) for e in ({}, extras, extras)]
    assert replies[0].choices == replies[1].choices == replies[2].choices
    assert caplog.messages == [f"Fields that were not used: {', '.join(extras)}."]


def test_a_served_name_is_in_every_reply_and_any_other_is_accepted(offline, monkeypatch):
    monkeypatch.setattr(offline.core, "warm_up_for_serving", lambda: None)
    thread, options = EngineThread(offline, 0), ReplyOptions("mine")
    with running(thread, Access(), options) as server, connect(f"{server.url}/v1") as own:
        (card,) = own.models.list()
        assert (card.id, card.root) == ("mine", offline.model.public_name)
        assert chat(own, max_tokens=1).model == "mine"
        assert own.responses.create(model="other", input="Hi", max_output_tokens=1).model == "mine"


def test_a_batch_line_and_a_record_get_the_servers_answer(client, offline):
    body = {"messages": HELLO, "temperature": 1.5, "seed": 3, "max_tokens": 12, "min_tokens": 3}
    body |= {"logit_bias": {"65": 6, str(TURN_END): 7}, "ignore_eos": True, "stop": "AAA"}
    text = chat(client, extra_body=body).choices[0].message.content
    assert [answer.text for answer in offline.generate([body, {"body": body}])] == [text] * 2
    assert "A" in text


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("frequency_penalty", 2.5),
        ("logit_bias", {"259": 10}),
        ("logit_bias", {"five": 10}),
        ("logit_bias", {"5": 101}),
        ("top_logprobs", 2),
        ("min_tokens", -1),
        ("continue_final_message", True),
        ("tool_choice", "required"),
        ("tools", [{"type": "function", "function": {"parameters": {}}}]),
        ("tools", [{"type": "web_search"}]),
        ("logprobs", 21),
        ("tools", [{"type": "function", "function": {"name": "f"}}]),
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "text"}}}),
        ("reasoning_effort", "great"),
        ("stop_token_ids", [5]),
        ("cache_salt", ""),
        ("temperature", -1),
        ("temperature", "hot"),
        ("top_p", 1.5),
        ("n", 0),
        ("n", 9),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("seed", 2**64),
        ("stop", [1]),
        ("stop", ["x"] * 17),
        ("stream_options", 1),
        ("messages", []),
        ("messages", ["Hi"]),
        ("messages", [{"role": "user"}]),
        ("messages", [{"role": "tool", "content": "4"}, *HELLO]),
        ("messages", [{"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}, *HELLO]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    ],
)
def test_a_parameter_that_cannot_be_honoured_gets_a_400_that_names_it(client, param, value):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, stream=True, extra_body={param: value})
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    assert f"'{param}" in refusal.value.body["message"]


@pytest.mark.parametrize(
    "prompt", ["", [], [[]], [0.5], [-1], [10**30], [1, "a"], [True], 5, ["a", ""]]
)
def test_a_bad_prompt_gets_a_400(client, prompt):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="any", prompt=prompt)
    assert refusal.value.param == "prompt"
    assert re.match(r"Invalid 'prompt(\[\d\])*': ", refusal.value.body["message"])


@pytest.mark.parametrize(
    "data",
    [b"", b"{", b"[]", b"\xff", b"[" * 5000, b'{"prompt": "\\ud800"}', b'{"top_p": NaN}'],
    ids=lambda data: ascii(data[:20]),
)
def test_a_body_that_is_no_json_object_gets_a_400(client, data):
    status, text = fetch(client, "/v1/completions", data)
    assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_may_be_a_file_as_windows_saves_it(client, encoding):
    body = '{"prompt": "ü"}'
    assert fetch(client, "/tokenize", body.encode(encoding)) == fetch(
        client, "/tokenize", body.encode()
    )


def test_a_long_prompt_is_refused_and_a_huge_one_is_not_even_tokenized(client, engine, monkeypatch):
    encode, lengths = engine.tokenizer.encode, []
    monkeypatch.setattr(
        engine.tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text)
    )
    for length in (300, 500_000):
        with pytest.raises(openai.BadRequestError) as refusal:
            client.completions.create(model="any", prompt="a" * length)
        assert refusal.value.code == "context_length_exceeded"
        assert "this model's maximum context length is" in refusal.value.message
    assert lengths == [300]


@pytest.mark.parametrize("says_its_length", [True, False])
def test_an_oversized_body_gets_a_413(client, says_its_length):
    pieces = [b" " * 2**16] * 17
    content = b"".join(pieces) if says_its_length else iter(pieces)
    with pytest.raises(openai.APIStatusError) as refusal:
        client.post("/completions", cast_to=object, content=content)
    assert refusal.value.status_code == 413


def test_only_health_is_open_without_the_key(client):
    assert fetch(client, "/health", key=None)[0] == 200
    for path in ("/metrics", "/v1/models", "/v1/models/x"):
        assert fetch(client, path, key=None)[0] == fetch(client, path, key="wröng")[0] == 401
    for path in ("/tokenize", "/detokenize"):
        assert fetch(client, path, b"{}", key=None)[0] == 401
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="wrong"))


def test_models_lists_the_one_model(client, tiny_model):
    (model,) = client.models.list()
    assert Model.model_validate(model.to_dict(), strict=True).id == tiny_model.name
    assert chat(client, max_tokens=1).model == model.id
    assert client.models.retrieve(model.id) == model and model.root == model.id
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


def test_an_unknown_route_gets_an_error_in_openais_form(client):
    with pytest.raises(openai.NotFoundError) as refusal:
        client.embeddings.create(model="any", input="Hi")
    assert "/v1/chat/completions" in refusal.value.body["message"]


def test_metrics_count_a_request(client):
    before = read_metrics(client)
    usage = chat(client, temperature=0, max_tokens=30).usage
    after = read_metrics(client)
    gained = {name: value - before.get(name, 0) for name, value in after.items()}
    steps = usage.completion_tokens - 1 - usage.completion_tokens_details.accepted_prediction_tokens
    assert gained["decode_tokens_total"] == usage.completion_tokens - 1
    assert gained["decode_steps_total"] == steps
    assert gained["requests_total 200"] == gained["time_to_first_token_seconds_count"] == 1
    assert gained["request_duration_seconds_sum"] > gained["time_to_first_token_seconds_sum"] > 0
    assert after["tokens_per_step"] == after["decode_tokens_total"] / after["decode_steps_total"]
    assert (after["k"], after["queue_depth"]) == (2, 0)
