"""Which split of a data set is meant."""

from collections.abc import Collection

from specformer_jax.errors import SpecformerError


def choose_split(source: str, asked: str | None, splits: Collection[str]) -> str:
    """The one asked for, else the training split (`train_sft` in UltraChat), else the only one."""
    candidates = [asked] if asked else ["train", "train_sft", *(splits if len(splits) == 1 else ())]
    for split in candidates:
        if split in splits:
            return split
    raise SpecformerError(
        f"{source} has no split '{candidates[0]}'. End the name with one of "
        f"{', '.join(f':{split}' for split in sorted(splits))}."
    )
