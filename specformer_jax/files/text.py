"""Text as editors, shells and spreadsheets save it."""

import codecs
import functools
import logging
import re

from specformer_jax.errors import SpecformerError

logger = logging.getLogger(__name__)

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def detect_encoding(sample: bytes, origin: str) -> str:
    """The encoding of a file that begins with `sample`: UTF-8 unless it shows otherwise.

    Unicode is not left to charset-normalizer. It takes some valid UTF-8, such as `x→y`, for
    Windows-1252, and likewise a file in which one damaged byte should spoil only its record.
    """
    for mark, encoding in _MARKS:
        if sample.startswith(mark):
            return encoding
    # UTF-16 with no mark shows in the zero half of each ASCII character.
    start = sample[:1024]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return detect_byte_encoding(sample, origin)


def detect_byte_encoding(sample: bytes, origin: str) -> str:
    """UTF-8 or Windows-1252, from any part of a file."""
    valid = len(sample.decode(errors="ignore").encode())
    if len(sample) - valid <= valid - len(sample.decode("ascii", "ignore")):  # Mostly UTF-8.
        return "utf-8"

    from charset_normalizer import from_bytes

    # The library samples, so it gets the telling lines. By default it refuses `£5 or ¥6`.
    lines = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    if not from_bytes(lines, cp_isolation=["cp1252"], threshold=0.8):
        return "utf-8"  # Its bad bytes are then refused where they stand.
    _tell_of_windows_1252(origin)
    return "cp1252"


@functools.cache  # A file is checked before it is read, and one notice is enough.
def _tell_of_windows_1252(origin: str) -> None:
    logger.warning(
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
