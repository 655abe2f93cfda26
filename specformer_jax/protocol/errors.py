"""The refusal of a request, which names the field at fault."""

import contextlib
import re
from collections.abc import Iterator

from specformer_jax.errors import SpecformerError


class RequestError(SpecformerError):
    """`field` may be a path, such as `messages[2].content`. `code` is one of OpenAI's."""

    def __init__(self, field: str, reason: str, code: str | None = None) -> None:
        super().__init__(field, reason, code)
        self.field, self.reason, self.code = field, reason, code

    @property
    def parameter(self) -> str:
        """The first name in its path."""
        return re.split(r"[.\[]", self.field)[0]

    def __str__(self) -> str:
        return f"Invalid '{self.field}': {self.reason}"


@contextlib.contextmanager
def within(path: str) -> Iterator[None]:
    """Puts this before the field of any refusal."""
    try:
        yield
    except RequestError as error:
        dot = "" if error.field[:1] in ("", "[") else "."
        raise RequestError(path + dot + error.field, error.reason, error.code) from None


@contextlib.contextmanager
def blaming(field: str) -> Iterator[None]:
    """Lays any refusal from below at this field."""
    try:
        yield
    except SpecformerError as error:
        raise RequestError(field, str(error)) from None
