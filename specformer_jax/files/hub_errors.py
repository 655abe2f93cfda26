"""What went wrong with the hub, in words that name a fix."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

from specformer_jax.errors import SpecformerError


class MissingRevisionError(SpecformerError):
    """The repository is there, and the branch, tag or commit is not."""


@contextlib.contextmanager
def explain_hub_failure(name: str, what: str, revision: str | None = None) -> Iterator[None]:
    """Turns the hub client's errors into messages with a fix."""
    from huggingface_hub import errors

    # The client warns of a full or read-only cache, and then fails if that matters.
    warnings.filterwarnings("ignore", "Not enough free disk space", module="huggingface_hub")
    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_is_not_an_ignored_error)
    try:
        yield
    except SpecformerError:
        raise
    except errors.GatedRepoError as error:
        raise SpecformerError(
            f"The {what} {name} is gated. Accept its terms on its page on the Hugging Face hub, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise MissingRevisionError(
            f"The {what} {name} has no branch, tag or commit {revision or 'main'}. Choose one "
            "from its page on the Hugging Face hub."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise SpecformerError(
            f"There is no {what} called {name}, here or on the Hugging Face hub. Check the "
            "spelling. If it is private, run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # Which HTTP library's errors these are depends on the version.
        raise SpecformerError(f"Cannot download the {what} {name}: {_why(error)}") from error


def _is_not_an_ignored_error(record: logging.LogRecord) -> bool:
    harmless = "Ignored error while", "Ignoring corrupted", "No files matched"
    return not str(record.msg).startswith(harmless)


def _why(error: Exception) -> str:
    from huggingface_hub import constants

    cause = error.__cause__ or error
    response = getattr(error, "response", None) or getattr(cause, "response", None)
    if constants.HF_HUB_OFFLINE:
        return "it is not all in the cache, and HF_HUB_OFFLINE is set. Unset it and run again."
    if response is None and isinstance(error, OSError) and error.strerror:
        return (
            f"its cache {constants.HF_HUB_CACHE} cannot be written ({error.strerror.lower()}). "
            "Fix that, or set HF_HOME to another disk."
        )
    if response is None:
        return (
            f"the hub cannot be reached ({type(cause).__name__}). Check the network and run "
            "again, or give a local path."
        )
    if response.status_code in (401, 403, 404):
        return (
            f"the hub refused it (HTTP {response.status_code}). Check the spelling, and run "
            "`hf auth login` or set HF_TOKEN."
        )
    return f"the hub answered HTTP {response.status_code}. Try again later."
