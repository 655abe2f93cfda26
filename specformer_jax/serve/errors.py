"""Errors in OpenAI's form."""

import contextlib
from collections.abc import Iterator
from typing import Any

from specformer_jax.errors import SpecformerError

_TYPES = {429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns the engine's refusal into a 400 that names the parameter."""
    try:
        yield
    except SpecformerError as error:
        heading = f"Invalid '{param}': "
        raise ApiError(400, heading + str(error).removeprefix(heading), param) from None
