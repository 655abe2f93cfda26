"""The public surface as plain data, and how a later one may differ from it.

`surface-0445603.json` holds what these functions returned for that release. They use only what a
user can: the package's exports, its command line, its routes and its files.
"""

import contextlib
import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys
import typing
import urllib.error
import urllib.request
from pathlib import Path
from unittest import mock

from typer.core import TyperGroup

import specformer_jax
from specformer_jax.cli import main

# One shape for most commands, so that they share their compiled programs.
ENGINE = "--k 3 --batch-size 1 --max-length 256 --dtype float32"
SAMPLING = "--max-new-tokens 160 --temperature 2 --seed 5"


def run(command, status=0):
    try:
        main(command.split())
    except SystemExit as ending:
        assert (ending.code or 0) == status


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def broken_promises(released, current, place=""):
    """A mapping may gain keys, and a list may grow at its end. Nothing else may change."""
    if isinstance(released, list) and isinstance(current, list):
        released, current = dict(enumerate(released)), dict(enumerate(current))
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            if key in current:
                yield from broken_promises(value, current[key], f"{place}/{key}")
            else:
                yield f"{place}/{key} is gone"
    elif released != current:
        yield f"{place} was {released!r} and is now {current!r}"


def shape_of(value):
    """Keys and JSON types. A list is known by its first item."""
    if isinstance(value, dict):
        return {key: shape_of(item) for key, item in value.items()}
    if isinstance(value, list):
        return [shape_of(item) for item in value[:1]]
    return "number" if type(value) in (int, float) else type(value).__name__


def commands():
    with mock.patch.object(TyperGroup, "main", autospec=True) as start:
        main([])
    return _command(start.call_args.args[0])


def _command(command):
    found = {name: _command(child) for name, child in getattr(command, "commands", {}).items()}
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            found.setdefault("arguments", []).append(_flag(parameter))
        else:
            found |= dict.fromkeys(parameter.opts + parameter.secondary_opts, _flag(parameter))
    return found


def _flag(parameter):
    """A required flag has no `default`, so it may become optional, but not the reverse."""
    kind = parameter.type_descriptor.annotation
    if typing.get_origin(kind) is typing.Literal:
        found = {"choices": dict.fromkeys(typing.get_args(kind), True)}
    else:
        found = {"kind": str(kind) if typing.get_origin(kind) else kind.__name__}
    if not parameter.required:
        found["default"] = parameter.default
    if parameter.envvar:
        found["variable"] = parameter.envvar
    return found


def python_names():
    exports = {name: getattr(specformer_jax, name) for name in specformer_jax.__all__}
    found = {name: {} for name in exports}
    for name, value in exports.items():
        if dataclasses.is_dataclass(value):
            found[name] = _signature(value) | {"frozen": value.__dataclass_params__.frozen}
    for name in ("load", "generate", "stream"):
        found["Engine"][name] = _signature(getattr(exports["Engine"], name))
    found["SpecformerError"]["is_exception"] = issubclass(exports["SpecformerError"], Exception)
    return found


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    optional = {p.name: p.default for p in parameters if p.default is not p.empty}
    return {
        "positional": [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD],
        "required": " ".join(p.name for p in parameters if p.name not in optional),
        "defaults": json.loads(json.dumps(optional, default=dataclasses.asdict)),
    }


def engine_stats():
    engine = specformer_jax.Engine.load(
        "model", "heads/medusa", k=3, batch_size=1, max_length=256, dtype="float32"
    )
    engine.generate(["sky?"], specformer_jax.Sampling(12, 2.0, seed=0))
    names = (name for name in dir(engine.stats) if not name.startswith("_"))
    return {name: shape_of(getattr(engine.stats, name)) for name in names}


def decode_stats():
    flags = "--model model --head none --batch-size 1 --max-length 128 --max-new-tokens 4"
    run(f"decode {flags} --prompt sky? --compare --stats stats.json")
    return shape_of(json.loads(Path("stats.json").read_text()))


def routes():
    ask = {"max_tokens": 12, "seed": 5, "temperature": 2}
    chat = ask | {"messages": [{"role": "user", "content": "sky?"}]}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    with _server() as url:
        found = {
            "/health": _call(f"{url}/health"),
            "/v1/models": _call(f"{url}/v1/models"),
            "/v1/models/NAME": _call(f"{url}/v1/models/{Path('model').resolve()}"),
            "/v1/models/other": _call(f"{url}/v1/models/other"),
        }
        for route, body in ("completions", ask | {"prompt": "sky?"}), ("chat/completions", chat):
            found[f"/v1/{route}"] = _call(f"{url}/v1/{route}", body)
            found[f"/v1/{route}, streamed"] = _call(f"{url}/v1/{route}", body | stream)
            found[f"/v1/{route}, refused"] = _call(f"{url}/v1/{route}", body | {"top_p": 2})
        return found | {"/metrics": _call(f"{url}/metrics")}


@contextlib.contextmanager
def _server():
    flags = "serve --model model --head none --batch-size 1 --host 127.0.0.1 --port 0"
    environment = os.environ | {"PYTHONPATH": str(Path(specformer_jax.__file__).parents[1])}
    environment.pop("SPECFORMER_API_KEY", None)
    command = [sys.executable, "-m", "specformer_jax", *flags.split()]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while not (url := re.search(r"http://127\.0\.0\.1:\d+", said)):
                line = server.stderr.readline()
                assert line, f"The server ended:\n{said}"
                said += line
            yield url[0]
        finally:
            server.kill()


def _call(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, None, 60)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        kind, text = reply.headers.get_content_type(), reply.read().decode()
    if kind == "application/json":
        content = shape_of(json.loads(text))
    elif kind == "text/event-stream":
        first, *_, usage, end = re.findall(r"^data: (.*)$", text, re.MULTILINE)
        content = [shape_of(json.loads(first)), shape_of(json.loads(usage)), end]
    else:
        content = _metrics(text)
    return {"status": reply.status, "type": kind, "body": content}


def _metrics(text):
    found = dict(re.findall(r"^# TYPE (specformer_\w+(?<!_created)) (\w+)$", text, re.MULTILINE))
    labels = re.findall(r"^(specformer_\w+(?<!_created))\{(\w+)=", text, re.MULTILINE)
    return found | {f"{name}{{{label}}}": "label" for name, label in labels}
