"""OpenAI's and Anthropic's HTTP APIs over the batch engine. It needs the `serve` extra."""

import importlib.util


def is_installed() -> bool:
    """Whether the `serve` extra is."""
    return all(map(importlib.util.find_spec, ("fastapi", "prometheus_client", "uvicorn")))
