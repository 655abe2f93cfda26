"""OpenAI's `response_format`, in a request or in a line of a batch file."""

from collections.abc import Mapping

from specformer_jax.datasets.fields import BadRecordError, show
from specformer_jax.tokenizer.tool_calls import Schema


def response_schema(response_format: object) -> Schema | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            return schema
    raise BadRecordError(
        f"'response_format' is {show(response_format)}. Give the type 'json_object', or "
        "'json_schema' with its 'schema'."
    )
