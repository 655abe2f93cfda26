"""The prompts that a Python caller hands over: one, a list, a table or a batch of columns."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from specformer_jax.datasets.fields import Fields, as_list, show
from specformer_jax.datasets.records import PROMPT_FIELDS
from specformer_jax.errors import SpecformerError
from specformer_jax.tokenizer.prompt import Message, Prompt


def each_prompt(given: Any) -> Iterator[object]:
    """One text, record, conversation or list of token ids is one prompt."""
    items = iter(_rows(given))
    for index, item in enumerate(items):
        is_part = isinstance(item, numbers.Number) or _is_message(item)
        if is_part and index:
            raise SpecformerError(
                f"Prompt {index} is only {show(item)}. Put the token ids or the messages of each "
                "prompt in a list of their own."
            )
        yield [item, *items] if is_part else item


def _rows(given: Any) -> Iterable[Any]:
    if isinstance(given, str | bytes | Prompt):
        return [given]
    if isinstance(given, Mapping):
        return _transposed(given) or [given]
    # Iterating a table would give its columns or their names.
    if hasattr(given, "to_pylist"):  # Arrow.
        return given.to_pylist()
    if hasattr(given, "to_dicts"):  # Polars.
        return given.to_dicts()
    if hasattr(given, "iterrows"):  # pandas.
        return given.to_dict("records")
    if hasattr(given, "iloc") and any(name in given for name in PROMPT_FIELDS):  # One of its rows.
        return [given.to_dict()]
    if not isinstance(given, Iterable) and not hasattr(given, "__getitem__"):
        raise SpecformerError(f"The prompts are {show(given)}. Give a text, or a list of prompts.")
    return given.tolist() if hasattr(given, "tolist") else given


def _transposed(batch: Mapping[Any, Any]) -> list[Any] | None:
    """The rows of a batch of columns, as slicing a data set gives. None for a single record."""
    columns = [None if isinstance(cells, str) else as_list(cells) for cells in batch.values()]
    lists = [column for column in columns if column]
    if len(lists) < len(columns) or len(set(map(len, lists))) != 1:
        return None
    rows = [dict(zip(batch, cells, strict=True)) for cells in zip(*lists, strict=True)]
    first = Fields(rows[0]).values
    name = next((name for name in PROMPT_FIELDS if name in first), None)
    if name is None or isinstance(first[name], numbers.Number | Mapping | Message):
        return None
    return None if name == "turns" and isinstance(first[name], str) else rows


def _is_message(item: Any) -> bool:
    return isinstance(item, Message) or (
        isinstance(item, Mapping)
        and {"role", "content"} <= item.keys()
        and item.keys().isdisjoint(PROMPT_FIELDS)
    )
