"""Errors, in OpenAI's form and in Anthropic's."""

from typing import Any

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind, message = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error"), str(self)
        if self.code == "context_length_exceeded":  # Claude Code knows it by these words.
            message = f"prompt is too long: {message}"
        error: dict[str, Any] = {"type": kind, "message": message}
        if self.param == "thread":  # The client's tool runner then sends whole conversations.
            error["details"] = {"error_code": "thread_unsupported_request", "unsupported": []}
        return {"type": "error", "error": error}
