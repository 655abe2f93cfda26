"""A request's JSON as a checked object, or a 400 that names the parameter."""

import json
import re
from typing import Annotated, Any, ClassVar, Self

import pydantic
import pydantic_core
from pydantic import Field

from specformer_jax.serve.errors import ApiError

# These cannot change an answer.
IGNORED = {
    "metadata",
    "model",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Where a route does not support one of these, it still takes a value that asks for nothing.
NEUTRAL: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "skip_special_tokens": [True],
    "stop_token_ids": [[]],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
}

TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]


class Part(pydantic.BaseModel):
    """Of a body. A null counts as absent."""

    model_config: ClassVar = pydantic.ConfigDict(strict=True, frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Self:
        for name, value in values.items():
            if name not in cls.model_fields and not _changes_nothing(name, value):
                raise _unsupported(name[:100])
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
            # pydantic names the member of a union too, as in `_Tool`, `list[int]` and `str`.
            path = [p for p in fault["loc"] if not re.search(r"^_|\[|^str$", str(p))]
            place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path)[1:]
            problem = "It should be an object" if fault["type"] == "model_type" else fault["msg"]
            message = f"Invalid '{place[:200]}': {problem.removeprefix('Value error, ')}."
            raise ApiError(400, message, str(fault["loc"][0])) from None


def read_object(data: bytes) -> dict[str, Any]:
    try:
        values = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(values, dict):
        raise ApiError(400, "The body should be a JSON object.")
    return values


def _changes_nothing(name: str, value: object) -> bool:
    is_neutral = any(type(value) is type(v) and value == v for v in NEUTRAL.get(name, ()))
    return value is None or name in IGNORED or is_neutral


def _unsupported(name: str) -> ApiError:
    other = f", or set it to {json.dumps(NEUTRAL[name][0])}" if name in NEUTRAL else ""
    message = f"'{name}' is not supported. Leave it out{other}."
    return ApiError(400, message, name, "unsupported_parameter")
