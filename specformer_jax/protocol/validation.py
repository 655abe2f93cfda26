"""JSON values as a checked object, or a refusal that names the field."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import Field

from specformer_jax.protocol.errors import RequestError

TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
# pydantic's path names the member of a union too, as in `ToolSelection`, `list[int]` and `str`.
_UNION_MEMBER = re.compile(r"^[_A-Z]|\[|^(str|bool|constrained-int)$")


class Part(pydantic.BaseModel):
    """Of a request. A null counts as absent."""

    model_config: ClassVar = pydantic.ConfigDict(strict=True, frozen=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
            path = [step for step in fault["loc"] if not _UNION_MEMBER.search(str(step))]
            field = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path)[1:]
            problem = "It should be an object" if fault["type"] == "model_type" else fault["msg"]
            raise RequestError(field[:200], f"{problem.removeprefix('Value error, ')}.") from None
