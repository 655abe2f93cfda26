"""A deadline for compiling a grammar.

A schema of two kilobytes can keep llguidance busy for minutes, and a thread cannot be stopped. So
each new grammar is first compiled by a child process, which runs this file, and which the kernel
kills at the deadline.
"""

import atexit
import functools
import json
import signal
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

# Of processor time, so that a busy machine refuses nothing more. Usual schemas take milliseconds.
MAX_SECONDS = 2.0
_VERDICTS_KEPT = 32
_lock = threading.Lock()


def compiles_in_time(source: str) -> bool:
    """An invalid grammar fails quickly, and so counts as in time."""
    with _lock:
        return _verdict(source)


@functools.lru_cache(_VERDICTS_KEPT)
def _verdict(source: str) -> bool:
    if _child().poll() is not None:
        _stop_child()
    child, answer = _child(), b""
    assert child.stdin and child.stdout
    try:
        child.stdin.write(json.dumps([source, MAX_SECONDS]).encode() + b"\n")
        child.stdin.flush()
        answer = child.stdout.readline()
    finally:
        if not answer:  # After Ctrl-C too, since its answer would pass for the next grammar's.
            _stop_child()
    if not answer and child.returncode > 0:
        raise RuntimeError(f"The process that compiles grammars exited with {child.returncode}.")
    return bool(answer)


@functools.cache
def _child() -> subprocess.Popen[bytes]:
    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    # In a session of its own, it gets no Ctrl-C from the terminal.
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)


@atexit.register
def _stop_child() -> None:
    if _child.cache_info().currsize:
        with _child() as child:
            child.kill()
        _child.cache_clear()


class _Bytes:
    """A token for each byte, and blanks for any control token that a grammar may name."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b"\xff<end>"] + [b""] * 2**19

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _compile_each_line() -> None:
    vocabulary = LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])
    for line in sys.stdin:
        source, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        matcher = LLMatcher(vocabulary, source, log_level=0)
        matcher.compute_bitmask()
        matcher.compute_ff_bytes()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(flush=True)


if __name__ == "__main__":
    _compile_each_line()
