"""What the user says in a chat. Blank lines say nothing."""

import contextlib
import io
import sys
from collections.abc import Generator, Iterator
from typing import Any, cast

from specformer_jax.cli.terminal import say
from specformer_jax.errors import SpecformerError
from specformer_jax.files.cache import cache_dir
from specformer_jax.files.text import is_misread, open_text

PROMPT = "> "
LINES_KEPT = 1000


class _Stdin(io.RawIOBase):
    """Lends standard input to wrappers, which would close it. A read gives what has come."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return cast(io.BufferedIOBase, sys.stdin.buffer).readinto1(buffer)


def piped_lines() -> Iterator[str]:
    """Each as soon as it is whole, so that a program can wait for the answer to write the next."""
    stream = io.BufferedReader(_Stdin())
    for number, line in enumerate(open_text(stream, stream.peek()), 1):
        if is_misread(line):
            raise SpecformerError(
                f"Standard input, line {number}: this is not UTF-8 text. Save it as UTF-8."
            )
        if line.strip():
            yield line.removesuffix("\n")


def typed_lines() -> Generator[str, None, None]:
    """Until Ctrl-D. Ctrl-C drops the line."""
    with _line_editing():
        while True:
            say("")
            try:
                line = _ask().strip()
            except KeyboardInterrupt:
                continue
            except UnicodeDecodeError as error:
                say(f"Error: that line is not {error.encoding}. Check the terminal's encoding.")
                continue
            except EOFError:
                say("")
                return
            if line:
                yield line


def _ask() -> str:
    if sys.stdout.isatty():
        return input(PROMPT)
    print(PROMPT, end="", file=sys.stderr, flush=True)  # stdout holds the answers alone.
    return input()


@contextlib.contextmanager
def _line_editing() -> Iterator[None]:
    """Importing readline gives `input` its editing keys."""
    import readline

    history = cache_dir("chat") / "history"
    readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.
    readline.set_history_length(LINES_KEPT)
    with contextlib.suppress(OSError):
        readline.read_history_file(history)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            history.parent.mkdir(0o700, parents=True, exist_ok=True)
            readline.write_history_file(history)
