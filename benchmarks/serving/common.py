"""What the server's benchmarks share: a server process, and a client that costs little CPU."""

import argparse
import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.common import forgetful, parse_k
from specformer_jax import Engine
from specformer_jax.engine.config import DraftLength

BATCH_SIZE, MAX_LENGTH = 16, 512
LIMITS = f"--batch-size={BATCH_SIZE}", f"--max-length={MAX_LENGTH}"

_TASKS = [
    "Explain {} to a ten-year-old.",
    "List five facts about {}.",
    "Write a short story in which {} matters.",
    "Write a Python class that models {}.",
    "Draft an email that invites a class to a talk on {}.",
    "What are common mistakes about {}?",
    "Write three quiz questions on {}, with answers.",
    "Plan a one-week course on {}.",
]
_TOPICS = "tides|bread|a library|chess|inflation|bees|railways|sleep|maps|glass|voting|rivers"


def make_prompts(count: int, first: int = 0) -> list[str]:
    """Numbered, so that no two share more than the chat template."""
    topics = _TOPICS.split("|")
    return [
        f"Task {i}. " + _TASKS[i % len(_TASKS)].format(topics[i // len(_TASKS) % len(topics)])
        for i in range(first, first + count)
    ]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model")
    parser.add_argument("--head")
    parser.add_argument("--k", default="auto", type=parse_k)
    return parser


def load_offline(options: argparse.Namespace, k: DraftLength) -> Engine:
    engine = Engine.load(
        options.model, options.head, k=k, batch_size=BATCH_SIZE, max_length=MAX_LENGTH
    )
    engine.core.warm_up(BATCH_SIZE)
    return forgetful(engine)


@dataclass(frozen=True)
class Client:
    port: int

    @contextlib.contextmanager
    def request(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        """Leaving the block hangs up."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        with contextlib.closing(connection):
            connection.request("GET" if body is None else "POST", path, data)
            with connection.getresponse() as response:
                yield response

    def metrics(self) -> dict[str, float]:
        with self.request("/metrics") as response:
            lines = response.read().decode().splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name.removeprefix("specformer_"): float(value) for name, value in pairs}


def chat_body(prompt: str, **options: object) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": prompt}], **options}


def stream_text(response: http.client.HTTPResponse) -> Iterator[str]:
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line[6:])["choices"][0]["delta"].get("content", "")


@contextlib.contextmanager
def start_server(options: argparse.Namespace, *limits: str) -> Iterator[Client]:
    flags = {name: getattr(options, name) for name in ("model", "head", "k")}
    command = [sys.executable, "-m", "specformer_jax", "serve", "--port=0", *limits]
    command += [f"--{name}={value}" for name, value in flags.items() if value is not None]
    no_key = {**os.environ, "SPECFORMER_API_KEY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=no_key) as server:
        assert server.stderr is not None
        try:
            for line in server.stderr:
                sys.stderr.write(line)
                if ready := re.match(r"Serving http://127\.0\.0\.1:(\d+)", line):
                    break
            else:
                sys.exit("The server did not start.")
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
            yield Client(int(ready[1]))
        finally:
            server.terminate()
            server.wait()
