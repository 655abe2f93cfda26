"""One request through the real server, on loopback."""

import contextlib
import http.client
import json
import secrets
import threading
from typing import Any

import tokenizers

from specformer_jax import serve
from specformer_jax.check.finding import Finding
from specformer_jax.check.lossless import MAX_LENGTH, NEW_TOKENS, first_wrong_token
from specformer_jax.check.workload import Workload
from specformer_jax.drafters.formats.head import Head
from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.engine import Engine
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.tokenizer import Tokenizer
from specformer_jax.tokenizer.tokenizer_files import Description

PROMPT = (3, 1, 4, 1, 5, 9, 2, 6)
PATIENCE_SECONDS = 300


def check_serving(workload: Workload) -> Finding:
    if not serve.is_installed():
        return Finding("skipped", "It needs an extra: pip install 'specformer-jax[serve]'")
    model = workload.load(workload.shallow)
    # `k` is left to `auto`, as users leave it.
    head = Head.random(workload.config.head, model)
    config = EngineConfig(head, batch_size=1, max_length=MAX_LENGTH)
    body = {"prompt": " ".join(map(str, PROMPT)), "max_tokens": NEW_TOKENS, "temperature": 0}
    body["min_tokens"] = NEW_TOKENS // 2  # So only the first steps have logits processors.
    status, reply = _ask(Engine(model, _numerals(model.config.vocab_size), config), body)
    if status != http.HTTPStatus.OK:
        return Finding("failed", f"The server answered {status}: {reply}")
    answer = [int(word) for word in json.loads(reply)["choices"][0]["text"].split()]
    request, faults = Request(0, 0, PROMPT, Sampling(NEW_TOKENS)), []
    if len(answer) != NEW_TOKENS:
        faults.append(f"The answer has {len(answer)} tokens, and should have {NEW_TOKENS}.")
    elif (position := first_wrong_token(model, request, answer)) is not None:
        faults.append(f"Token {position} of the answer is not the model's likeliest.")
    return Finding.of(faults, f"/v1/completions gave the model's own {NEW_TOKENS} tokens.")


def _numerals(size: int) -> Tokenizer:
    """Each token is written as its id, so that an answer's text can be read back."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(size)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend, Description(), {})


def _ask(engine: Engine, body: dict[str, Any]) -> tuple[int, str]:
    from specformer_jax.serve.access import Access
    from specformer_jax.serve.engine_thread import EngineThread
    from specformer_jax.serve.server import Server, bind

    key = secrets.token_hex()
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with bind("127.0.0.1", 0) as listener:
        server = Server(EngineThread(engine, max_queue=0), listener, Access(key))
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        host, port = listener.getsockname()
        try:
            with contextlib.closing(
                http.client.HTTPConnection(host, port, PATIENCE_SECONDS)
            ) as client:
                client.request("POST", "/v1/completions", json.dumps(body), headers)
                response = client.getresponse()
                return response.status, response.read().decode()
        finally:
            server.should_exit = True
            thread.join(PATIENCE_SECONDS)
