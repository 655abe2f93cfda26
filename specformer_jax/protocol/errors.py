"""The refusal of a request, which names the field at fault."""

import contextlib
from collections.abc import Iterator

from specformer_jax.errors import SpecformerError


class RequestError(SpecformerError):
    """`field` may be a path, such as `messages[2].content`. `code` is one of OpenAI's."""

    def __init__(self, field: str, reason: str, code: str | None = None) -> None:
        super().__init__(field, reason, code)
        self.field, self.reason, self.code = field, reason, code

    def __str__(self) -> str:
        return f"Invalid '{self.field}': {self.reason}"


@contextlib.contextmanager
def blaming(field: str) -> Iterator[None]:
    """Lays any refusal from below at this field."""
    try:
        yield
    except SpecformerError as error:
        raise RequestError(field, str(error)) from None
