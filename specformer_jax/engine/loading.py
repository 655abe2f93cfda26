"""From a user's names and flags to a drafter for the model."""

import contextlib
import logging
import os
import shlex
from pathlib import Path

from specformer_jax.drafters.base import DrafterSource
from specformer_jax.drafters.formats.head import SHIPPED_FOLDER, Head
from specformer_jax.drafters.known_models import find_known
from specformer_jax.drafters.methods.draft_model import DraftModelSource
from specformer_jax.drafters.methods.lookup import LOOKUP
from specformer_jax.drafters.methods.mtp import MTP
from specformer_jax.engine.config import DraftLength
from specformer_jax.errors import SpecformerError
from specformer_jax.models.loader import TargetModel
from specformer_jax.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def open_head(name: str | os.PathLike[str]) -> DrafterSource | None:
    if name == "lookup":
        return LOOKUP
    if name == "mtp" and not Path(name).is_dir():
        return MTP
    return None if name == "none" else Head.load(name)


def default_drafter(model: TargetModel, tokenizer: Tokenizer, k: DraftLength) -> DrafterSource:
    """Says its choice in one line. Whatever else cannot serve gives way to lookup."""
    head, known = Head.load(SHIPPED_FOLDER), find_known(model)
    if head.base_fingerprint == model.fingerprint:
        log.info("Drafting with the shipped head for %s.", head.base_model)
        return head
    if MTP.is_in(model) and (k == "auto" or k <= MTP.settings.longest_chain):
        log.info("Drafting with the model's own multi-token layer.")
        return MTP
    if k == "auto" or k <= head.settings.longest_chain:
        with contextlib.suppress(SpecformerError):
            return head.carried_over(model, tokenizer)
    if known and known.fingerprint == model.fingerprint:
        try:
            source = DraftModelSource.open(known.draft_model, model, tokenizer)
        except SpecformerError as error:
            log.info("Drafting with lookup, since the default draft model cannot serve. %s", error)
            return LOOKUP
        log.info("Drafting with %s. --head lookup does without it.", known.draft_model)
        return source
    settings = f"model={shlex.quote(model.name)} output_dir=runs/mine"
    cure = (
        f"try --draft-model {known.draft_model}"
        if known
        else f"give a smaller relative as --draft-model, or run: specformer train {settings}"
    )
    log.info("Drafting with lookup, which copies from the text. For more speed, %s", cure)
    return LOOKUP
