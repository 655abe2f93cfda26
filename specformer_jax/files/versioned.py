"""JSON records that users keep, such as a head's config, and that later releases must open."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pydantic

from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import read_json, write_atomically

Record = TypeVar("Record")
Values = dict[str, Any]


@dataclass(frozen=True)
class Format(Generic[Record]):
    """One kind of record. Its `format_version` is kept here, and is no field of the schema."""

    # A dataclass, a pydantic model or any other type that pydantic validates.
    schema: type[Record]
    version: int
    # Today's keys from the stored ones and their version. It is called for every version, since
    # a key that earlier releases can ignore is added without a new one.
    upgrade: Callable[[Values, int], Values] = lambda values, version: values
    # What to do about a damaged record, as a sentence.
    remedy: str = "Copy it again."

    def read(self, path: str | os.PathLike[str]) -> Record:
        return self.load(read_json(path), os.fspath(path))

    def write(self, path: str | os.PathLike[str], record: Record) -> None:
        write_atomically(path, f"{json.dumps(self.dump(record), indent=2)}\n".encode())

    def loads(self, text: str | bytes, origin: str) -> Record:
        """From JSON that is not a file of its own. `origin` names it in messages."""
        try:
            values = json.loads(text)
        except (ValueError, RecursionError):
            raise self._damaged(origin, "it is cut short or is not JSON") from None
        return self.load(values, origin)

    def load(self, stored: object, origin: str) -> Record:
        if not isinstance(stored, dict):
            raise self._damaged(origin, "it is not a JSON object")
        version = stored_version(stored, self.version, origin)
        values = {key: value for key, value in stored.items() if key != "format_version"}
        try:
            values = self.upgrade(values, version)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise self._damaged(origin, f"it is not laid out as version {version}") from error
        try:
            return pydantic.TypeAdapter(self.schema).validate_python(values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            why = f"'{key}': {problem['msg']}" if key else problem["msg"]
            raise self._damaged(origin, why) from None

    def dump(self, record: Record) -> Values:
        values = pydantic.TypeAdapter(self.schema).dump_python(record, mode="json")
        return {"format_version": self.version, **values}

    def _damaged(self, origin: str, why: str) -> SpecformerError:
        return SpecformerError(f"{origin} is damaged ({why}). {self.remedy}")


def stored_version(values: Mapping[str, Any], newest: int, origin: str) -> int:
    """Read before the other keys, which a later format may have changed. None means 1."""
    stored = values.get("format_version")
    try:
        version = pydantic.TypeAdapter(pydantic.PositiveInt).validate_python(
            1 if stored is None else stored
        )
    except pydantic.ValidationError:
        raise SpecformerError(
            f"{origin}: 'format_version' should be a valid integer from 1 to {newest}, but is "
            f"{stored!r:.40}."
        ) from None
    if version > newest:
        raise SpecformerError(
            f"{origin} has format version {version}, and this release reads up to {newest}. "
            "Upgrade specformer-jax."
        )
    return version
