"""Text as editors, shells and spreadsheets save it."""

import codecs
import functools
import io
import json
import re
from typing import IO

from specformer_jax.errors import SpecformerError

# Bytes that cannot be decoded become this lone surrogate, so that their line can be named.
_BAD_BYTES, _MARK_BAD_BYTES = "\udcff", "specformer.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD_BYTES, getattr(error, "end", 0)))
_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")


def open_text(stream: IO[bytes], start: bytes, encoding: str | None = None) -> io.TextIOWrapper:
    """`start` is how the stream begins. A byte-order mark there outranks `encoding`."""
    unicode = json.detect_encoding(start)
    if encoding is None or unicode in _WITH_BYTE_ORDER_MARK:
        encoding = unicode
    return io.TextIOWrapper(stream, encoding, _MARK_BAD_BYTES)


def is_misread(text: str) -> bool:
    """Whether text from `open_text` shows that its bytes have another encoding."""
    return _BAD_BYTES in text or "\0" in text


def check_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(bytes(4)), name, _MARK_BAD_BYTES).read()
    except (LookupError, ValueError):
        raise SpecformerError(
            f"The encoding {name!r} is unknown, or needs a byte order. Give a name such as cp1252 "
            "(Windows' ANSI in western Europe and the Americas), cp1250, gbk or utf-16-le."
        ) from None
    return name


def decode_text(data: bytes, origin: str) -> str:
    """The text of a JSON or YAML file, which both standards hold to Unicode."""
    text = data.decode(json.detect_encoding(data), _MARK_BAD_BYTES)
    if is_misread(text):
        line = next(n for n, line in enumerate(text.splitlines(), 1) if is_misread(line))
        raise SpecformerError(f"{origin}, line {line}: this is not UTF-8 text. Save it as UTF-8.")
    return text


def shared_start(first: str, second: str) -> str:
    unequal = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(unequal, len(second))]


@functools.lru_cache(maxsize=256)  # Every record of a file has the same keys.
def plain_key(key: str) -> str:
    """One spelling for `Max New Tokens`, `max-new-tokens` and `maxNewTokens`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", key)
    return "_".join(words.replace("-", " ").lower().split())
