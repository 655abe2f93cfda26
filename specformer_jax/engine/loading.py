"""From a user's names and flags to a model and a drafter that belong together."""

import logging
import os
from pathlib import Path
from typing import Literal

from jaxtyping import Array, PyTree

from specformer_jax.drafters.base import Drafter
from specformer_jax.drafters.formats.head import Head
from specformer_jax.drafters.methods.lookup import LOOKUP, Lookup
from specformer_jax.engine.speculation_policy import auto_depths
from specformer_jax.errors import SpecformerError
from specformer_jax.models.loader import TargetModel

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHIPPED_HEADS = Path(__file__).parents[1] / "drafters" / "shipped"

Draft = Head | Literal["lookup", "none"]
Depth = int | Literal["auto"]


def open_head(name: str | os.PathLike[str]) -> Draft:
    if name == "lookup":
        return "lookup"
    return "none" if name == "none" else Head.load(name)


def default_head(model: TargetModel) -> Draft:
    for config in sorted(SHIPPED_HEADS.glob("*/config.json")):
        head = Head.load(config.parent)
        if head.base_fingerprint == model.fingerprint:
            log.info("Drafting with the shipped head for %s.", head.base_model)
            return head
    log.info("No shipped head fits %s, so drafts are copied from the text (lookup).", model.name)
    return "lookup"


def depths_for(head: Draft, k: Depth) -> tuple[int, ...]:
    """The values of `k` to compile for."""
    if k != "auto" and (type(k) is not int or k < 0):
        raise SpecformerError(f"k is {k!r}. Give a whole number from 0, or 'auto'.")
    if head == "none":
        if k not in (0, "auto"):
            raise SpecformerError(f"k is {k}, but the head is 'none'. Name a head, or set k to 0.")
        return (0,)
    deepest = (head.settings if isinstance(head, Head) else LOOKUP).depth
    if k == "auto":
        return auto_depths(deepest)
    if k > deepest:
        raise SpecformerError(
            f"k is {k}, beyond this head's depth of {deepest}. Set k to at most {deepest}, or "
            "train a head with a larger head.depth."
        )
    return (k,)


def bind(head: Draft, model: TargetModel) -> tuple[Drafter | None, PyTree[Array]]:
    if isinstance(head, Head):
        head.check_fits(model)
        return head.bind(model)
    return (Lookup(LOOKUP, model.config, model.compute) if head == "lookup" else None), {}
