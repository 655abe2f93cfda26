import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from specformer_jax import Engine, Sampling
from specformer_jax.engine.model_runner import ModelRunner
from specformer_jax.protocol.builder import RequestBuilder
from specformer_jax.serve import engine_thread
from tests.support.checkpoints import spoil_token, write_tiny_model
from tests.support.engines import watch_compiler
from tests.support.server import fetch, read_metrics, serving, wait_until


def complete(client, prompt="Hello", **options):
    options = {"temperature": 0, "max_tokens": 30, **options}
    return client.completions.create(model="any", prompt=prompt, **options)


@pytest.fixture
def hold(client, engine, monkeypatch):
    """While set, the engine admits rows and gives each its first token, but no more."""
    held, decode = threading.Event(), engine.core.scheduler._schedule_decode

    def decode_unless_held():
        if held.is_set():
            threading.Event().wait(0.005)
            return None
        return decode()

    monkeypatch.setattr(engine.core.scheduler, "_most_decoding_in_chunk", 0)
    monkeypatch.setattr(engine.core.scheduler, "_schedule_decode", decode_unless_held)
    held.set()
    yield held
    held.clear()
    wait_until(lambda: not engine.core.busy)


def test_good_clients_among_bad_ones_get_their_own_answers_with_no_compilation(client, offline):
    prompts = [f"Prompt {i} " * (i + 1) for i in range(20)]
    expected = offline.generate(prompts, Sampling(30, temperature=1.0, seed=0), raw=True)

    def ask(index):
        with pytest.raises(openai.BadRequestError):
            complete(client, [10**6])
        return complete(client, prompts[index], temperature=1, seed=index).choices[0].text

    with watch_compiler() as compilations, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(20))) == [answer.text for answer in expected]
    assert compilations == []


def test_a_request_joins_the_running_batch(client, hold):
    with complete(client, stream=True) as slow:
        next(slow)
        assert complete(client, "Another", max_tokens=1).choices[0].finish_reason == "length"
        assert read_metrics(client)["running_rows"] == 1


def test_a_full_queue_gets_a_429_until_a_client_leaves(client, engine, hold):
    with complete(client, n=8, stream=True):
        wait_until(lambda: len(engine.core.scheduler.running) == 4)
        assert read_metrics(client)["queue_depth"] == 4
        with pytest.raises(openai.RateLimitError) as refusal:
            complete(client)
        assert refusal.value.response.headers["retry-after"] == "1"
    wait_until(lambda: not engine.core.busy)
    assert len(complete(client, n=8, max_tokens=1).choices) == 8


def test_a_client_that_gives_up_on_a_whole_answer_frees_its_row(client, engine, hold):
    before = read_metrics(client).get("requests_total 499", 0)
    with pytest.raises(openai.APITimeoutError):
        complete(client, timeout=0.5)
    wait_until(lambda: read_metrics(client).get("requests_total 499", 0) == before + 1)
    wait_until(lambda: not engine.core.busy)


def test_an_engine_failure_fails_the_requests_in_flight_and_no_later_one(
    client, engine, monkeypatch, caplog
):
    expected = complete(client).choices

    def fail(*arguments):
        raise RuntimeError("The device is gone.")

    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "allocate", fail)
        with pytest.raises(openai.APIError, match="engine failed"):
            list(complete(client, stream=True))
        assert fetch(client, "/health")[0] == 503
        with pytest.raises(openai.InternalServerError):
            complete(client)
    wait_until(lambda: fetch(client, "/health")[0] == 200)
    assert complete(client).choices == expected
    assert "The device is gone." in caplog.text


def test_health_fails_while_a_step_does_not_end(client, engine, monkeypatch):
    is_free, step = threading.Event(), engine.core.step
    monkeypatch.setattr(engine.core, "step", lambda: is_free.wait(60) and step())
    monkeypatch.setattr(engine_thread, "SECONDS_UNTIL_STUCK", 0)
    try:
        wait_until(lambda: fetch(client, "/health")[0] == 200)  # To wait for work is not stuck.
        with complete(client, stream=True):
            wait_until(lambda: fetch(client, "/health") == (503, '{"status":"stuck"}'))
            with pytest.raises(openai.InternalServerError, match="stuck"):
                complete(client)
    finally:
        is_free.set()
    wait_until(lambda: fetch(client, "/health")[0] == 200)


def test_slow_schemas_hold_up_no_other_request_and_go_with_their_clients(client, monkeypatch):
    is_free, begun = threading.Event(), []

    def compile_slowly(builder, request):
        begun.append(request)
        return is_free.wait(60) and request

    def ask_and_leave(_):
        with pytest.raises(openai.APITimeoutError):
            complete(client, timeout=0.5, extra_body={"response_format": {"type": "json_object"}})

    monkeypatch.setattr(RequestBuilder, "constrain", compile_slowly)
    before = read_metrics(client).get("requests_total 499", 0)
    try:
        with ThreadPoolExecutor(7) as pool:
            list(pool.map(ask_and_leave, range(7)))
        wait_until(lambda: read_metrics(client).get("requests_total 499", 0) == before + 7)
        assert complete(client).choices[0].text
    finally:
        is_free.set()
    assert complete(client).choices[0].text and 0 < len(begun) < 7


def test_logits_that_are_not_finite_fail_that_request_alone(offline, tmp_path):
    folder = spoil_token(write_tiny_model(tmp_path), 200)
    [expected] = offline.generate(["Hello"], Sampling(30), raw=True)
    engine = Engine.load(folder, "lookup", k=2, batch_size=4, max_length=300)
    with serving(engine, max_queue=4) as client, complete(client, stream=True) as running:
        with pytest.raises(openai.InternalServerError, match="NaN or infinite"):
            complete(client, [65, 200])
        assert "".join(chunk.choices[0].text for chunk in running) == expected.text
        assert fetch(client, "/health")[0] == 200
        assert complete(client).choices[0].text == expected.text
