"""Text as editors, shells and spreadsheets save it."""

import functools
import logging
import re

from specformer_jax.errors import SpecformerError

log = logging.getLogger(__name__)

_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
# Offered only so that text in other scripts does not pass for Windows-1252.
_REFUSED = ["cp1251", "cp932", "gb18030"]


def detect_encoding(sample: bytes, origin: str) -> str:
    """Of the file that `sample` is a part of. If none fits, UTF-8 refuses it where it fails."""
    import chardet  # charset-normalizer takes some valid UTF-8, such as `x→y`, for Windows-1252.

    encoding = chardet.detect(
        sample,
        max_bytes=len(sample) + 1,
        include_encodings=_ENCODINGS + _REFUSED,
        no_match_encoding="utf-8",
        compat_names=False,
    )["encoding"]
    if encoding == "cp1252":
        _tell_of_windows_1252(origin)
    return "utf-8" if encoding in (None, "ascii", *_REFUSED) else str(encoding)


@functools.cache  # A file is checked before it is read, and one notice is enough.
def _tell_of_windows_1252(origin: str) -> None:
    log.warning(
        "Took %s as Windows-1252, since it is not UTF-8. If its letters come out wrong, save it "
        "as UTF-8.",
        origin,
    )


def decode_text(data: bytes, origin: str) -> str:
    """A whole file's text, without its byte-order mark."""
    try:
        return data.decode(detect_encoding(data, origin))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecformerError(
            f"{origin}, line {line}: this is not Unicode or Windows-1252 text. Save the file as "
            "UTF-8."
        ) from None


def shared_start(first: str, second: str) -> str:
    unequal = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(unequal, len(second))]


@functools.lru_cache(maxsize=256)  # Every record of a file has the same keys.
def plain_key(key: str) -> str:
    """One spelling for `Max New Tokens`, `max-new-tokens` and `maxNewTokens`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", key)
    return "_".join(words.replace("-", " ").lower().split())
