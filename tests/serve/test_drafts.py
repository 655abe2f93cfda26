"""Whose answers a request may draft from, and predicted outputs."""

import json

import openai
import pytest

from specformer_jax.serve.engine_thread import EngineThread
from tests.support.server import fetch

TOKENS = 40
# Letters at random, which only the answer itself can foretell.
RANDOM = {"temperature": 2, "logit_bias": dict.fromkeys(map(str, range(65, 91)), 100)}


def ask(client, seed, **options):
    messages = [{"role": "user", "content": "Hello there"}]
    return client.chat.completions.create(
        model="", messages=messages, seed=seed, max_tokens=TOKENS, **RANDOM, **options
    )


def is_recalled(client, seed, **keys):
    usage = ask(client, seed, extra_body=keys).usage
    return usage.completion_tokens_details.accepted_prediction_tokens > TOKENS / 2


def test_requests_share_answers_only_under_the_same_keys(client):
    salt, key = {"cache_salt": "a"}, {"prompt_cache_key": "a"}
    for keys in (salt, key, salt | key, {"cache_salt": "b"}):
        assert [is_recalled(client, 1, **keys) for _ in range(2)] == [False, True]
    for keys in ({}, {}, {"prompt_cache_key": ""}):
        assert not is_recalled(client, 1, **keys)


def test_shared_answers_leave_out_those_with_a_key(client, engine, monkeypatch):
    monkeypatch.setattr(engine.core, "sharing", engine.core.sharing)
    EngineThread(engine, max_queue=0, shares_answers=True)
    assert not is_recalled(client, 2, cache_salt="a")
    assert [is_recalled(client, 2) for _ in range(2)] == [False, True]
    assert not is_recalled(client, 2, prompt_cache_key="c")


def test_usage_counts_the_prediction_and_nothing_else(client, engine):
    def counts(content, **options):
        reply = ask(client, 3, prediction={"type": "content", "content": content}, **options)
        usage = list(reply)[-1].usage if options else reply.usage
        details = usage.completion_tokens_details
        assert usage.completion_tokens == TOKENS
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    text, before = ask(client, 3).choices[0].message.content, engine.stats.steps
    assert counts(text) == (TOKENS, 0)
    assert engine.stats.steps - before == (TOKENS - 1) // 3
    parts = [{"type": "text", "text": part} for part in (text[:10], text[10:20], "??", text[25:])]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    assert counts(parts) == counts(parts, **streamed) == (TOKENS - 5, 2)
    assert (counts("no such words"), counts("")) == ((0, 13), (0, 0))


@pytest.mark.parametrize("prediction", ["text", {"type": "file", "content": "a"}, {"content": 1}])
def test_a_prediction_of_another_form_is_refused_by_name(client, prediction):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, 0, prediction=prediction)
    assert refusal.value.param.startswith("prediction")


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("completions", {"prompt": "Hi", "max_tokens": TOKENS}),
        ("responses", {"input": "Hi", "max_output_tokens": TOKENS}),
        ("messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": TOKENS}),
    ],
)
def test_the_keys_reach_the_engine_on_every_route(client, engine, route, body):
    def is_quick(**keys):
        before, data = engine.stats.steps, {"model": "", "seed": 4, **RANDOM, **body, **keys}
        assert fetch(client, f"/v1/{route}", json.dumps(data).encode())[0] == 200
        return engine.stats.steps - before < TOKENS / 2

    for name in ("cache_salt", "prompt_cache_key"):
        assert [is_quick(**{name: route + key}) for key in "aab"] == [False, True, False]
    assert not (is_quick() or is_quick())


def test_a_prediction_that_breaks_a_schema_changes_no_choice(client):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 4, "maxItems": 4}
    form = {"type": "json_schema", "json_schema": {"name": "flags", "schema": schema}}
    expected = ask(client, 5, n=2, response_format=form)
    texts = [choice.message.content for choice in expected.choices]
    prediction = {"type": "content", "content": f"{texts[0][:-1]}, 7]<|im_end|>"}
    reply = ask(client, 5, n=2, response_format=form, prediction=prediction)
    assert [choice.message.content for choice in reply.choices] == texts
    accepted = reply.usage.completion_tokens_details.accepted_prediction_tokens
    assert len(texts[0]) - 1 <= accepted <= reply.usage.completion_tokens
