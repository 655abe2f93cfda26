"""A row of a tokenized data set, whose masks say which ids are padding and which the answer."""

from typing import Any

from specformer_jax.datasets.fields import BadRecordError, Fields, as_list, as_structure

IGNORED_LABEL = -100


def split_token_ids(
    ids: tuple[int, ...], fields: Fields
) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The prompt and the last answer, both without padding."""

    def mask(value: Any) -> list[bool] | None:
        items = _numbers(value)
        fits = len(items) == len(ids) and all(item in (0, 1) for item in items)
        return list(map(bool, items)) if fits else None

    def labelled(value: Any) -> list[bool] | None:
        labels = _numbers(value)
        pairs = zip(labels, ids, strict=False)
        fits = len(labels) == len(ids) and all(a in (IGNORED_LABEL, b) for a, b in pairs)
        return [label != IGNORED_LABEL for label in labels] if fits else None

    if "attention_mask" in fields.unused():
        if not any(is_real := fields.optional(mask, "attention_mask") or []):
            raise BadRecordError(
                "'attention_mask' should have a 0 or a 1 for each of the 'input_ids', and some 1."
            )
    else:
        is_real = [True] * len(ids)
    tokens = tuple(token for token, kept in zip(ids, is_real, strict=True) if kept)
    for marks in (
        fields.optional(labelled, "labels"),
        fields.optional(mask, "completion_mask"),
        fields.optional(mask, "assistant_masks"),
    ):
        is_answer = bytes(mark for mark, kept in zip(marks or (), is_real, strict=False) if kept)
        end = is_answer.rfind(True) + 1
        # Where every token is learnt, as in plain language modelling, none is the answer.
        if start := is_answer.rfind(False, 0, end) + 1:
            return tokens[:start], tokens[start:end]
    return tokens, None


def _numbers(value: Any) -> list[Any]:
    return [as_structure(item) if isinstance(item, str) else item for item in as_list(value) or ()]
