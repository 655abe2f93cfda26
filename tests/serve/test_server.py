import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from specformer_jax import Engine, SpecformerError
from specformer_jax.serve.server import bind
from tests.support.server import API_KEY, connect, read_metrics, serving


def test_the_command_is_private_and_finishes_its_requests_on_sigterm(tiny_model):
    flags = ["--model", tiny_model, "--k", "0", "--batch-size", "1", "--api-key", API_KEY]
    command = [sys.executable, "-m", "specformer_jax", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = next(line for line in server.stderr if line.startswith("Serving"))
            client = connect(re.search(r"http://127\.0\.0\.1:\d+/v1", ready)[0])
            assert read_metrics(client)["compilations_total"] > 0
            with pytest.raises(openai.BadRequestError):
                client.completions.create(
                    model="any", prompt="My secret", extra_query={"q": "secret"}, n=0
                )
            stream = client.completions.create(
                model="any", prompt="My secret", n=128, max_tokens=100, stream=True
            )
            server.send_signal(signal.SIGTERM)
            assert sum(bool(chunk.choices[0].finish_reason) for chunk in stream) == 128
            assert server.wait(60) == 0
            log = server.stderr.read()
            assert log.startswith("Stopping") and "secret" not in log
        finally:
            server.kill()


def test_a_port_in_use_is_refused_with_the_cure():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(SpecformerError, match=f"port {port}: address already in use.*--port"):
            bind("127.0.0.1", port)


@pytest.mark.slow
def test_eight_streams_at_once_get_the_text_of_transformers(smollm):
    import transformers

    from tests.support.reference import load_reference

    topics = ["rain", "a sorting algorithm", "tea", "7 times 8", "Zürich", "emoji 🙂", "owls", "if"]
    chats = [[{"role": "user", "content": f"Tell me about {topic}."}] for topic in topics]
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm, padding_side="left")
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    output = load_reference(smollm).generate(**batch, max_new_tokens=24, do_sample=False)
    answers = output[:, batch["input_ids"].shape[1] :]

    def stream(messages):
        chunks = client.chat.completions.create(
            model=smollm, messages=messages, temperature=0, max_tokens=24, stream=True
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    engine = Engine.load(smollm, k=4, batch_size=8, max_length=128)
    with serving(engine, max_queue=0) as client, ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(stream, chats))
    assert texts == tokenizer.batch_decode(answers, skip_special_tokens=True)
