"""`specformer chat`."""

import contextlib
import itertools
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from specformer_jax.cli.flags import ModelFlags, SamplingFlags, flag, with_flag_groups
from specformer_jax.cli.questions import piped_lines, typed_lines
from specformer_jax.cli.streaming import Streaming
from specformer_jax.cli.terminal import count, say
from specformer_jax.engine.stats import Stats
from specformer_jax.errors import SpecformerError

if TYPE_CHECKING:
    from specformer_jax.engine.conversation import Conversation
    from specformer_jax.engine.engine import Engine
    from specformer_jax.engine.sequence import Sequence

HELP = "Type /drafts to switch colours on or off, /clear to start again, or Ctrl-D to leave."


@dataclass(frozen=True)
class ChatSamplingFlags(SamplingFlags):
    max_new_tokens: Annotated[int, flag("N", "The most tokens in an answer.")] = 512


@with_flag_groups
def chat(
    model_flags: ModelFlags,
    sampling_flags: ChatSamplingFlags,
    system: Annotated[str | None, flag("TEXT", "Begin with this system message.")] = None,
    show_drafts: Annotated[
        bool, typer.Option("--show-drafts", help="Print accepted draft tokens in green.")
    ] = False,
) -> None:
    """Talk to the model. Piped input is answered line by line."""
    sampling = sampling_flags.checked()
    engine = model_flags.load()

    from specformer_jax.engine.conversation import Conversation

    session = _Session(engine, Conversation(engine, sampling, system), show_drafts)
    if not sys.stdin.isatty():
        session.answer_piped_lines()
        return
    say(HELP)
    with contextlib.closing(typed_lines()) as lines:
        for line in itertools.takewhile(lambda line: line not in ("/exit", "/quit"), lines):
            session.take_typed_line(line)


@dataclass
class _Session:
    engine: "Engine"
    conversation: "Conversation"
    shows_drafts: bool

    def answer_piped_lines(self) -> None:
        was_stopped = False
        for line in piped_lines():
            is_stopped = not self._answer(line)
            if is_stopped and was_stopped:  # There is no prompt at which to leave.
                raise KeyboardInterrupt
            was_stopped = is_stopped

    def take_typed_line(self, line: str) -> None:
        if line == "/drafts":
            self.shows_drafts = not self.shows_drafts
            say(f"Drafted tokens are {'green' if self.shows_drafts else 'no longer coloured'}.")
        elif line == "/clear":
            self.conversation.clear()
            say("This is a new conversation.")
        elif line[0] == "/" and line[1:].isalpha():
            say(HELP)
        else:
            try:
                self._answer(line)
            except SpecformerError as error:
                say(f"Error: {error}")

    def _answer(self, question: str) -> bool:
        """False if Ctrl-C ended it."""
        try:
            with _first_ctrl_c() as is_stopped, Streaming() as out:

                def write(piece: str, is_drafted: bool) -> None:
                    out.write(piece, is_coloured=is_drafted and self.shows_drafts)

                out.wait("Reading the prompt.")
                sequence = self.conversation.answer(question, write, is_stopped)
                out.write("\n")
        except KeyboardInterrupt:
            say("Stopped. That message is not kept.")
            return False
        say(_speed(sequence, self.engine.stats))
        return sequence.finish_reason is not None


@contextlib.contextmanager
def _first_ctrl_c() -> Iterator[threading.Event]:
    """Lets the step finish, since interrupting it would lose the cache. A second does not wait."""
    is_pressed = threading.Event()

    def press(*details: object) -> None:
        if is_pressed.is_set():
            raise KeyboardInterrupt
        is_pressed.set()

    before = signal.signal(signal.SIGINT, press)
    try:
        yield is_pressed
    finally:
        signal.signal(signal.SIGINT, before)


def _speed(sequence: "Sequence", stats: Stats) -> str:
    parts = [count(len(sequence.tokens), "token")]
    if stats.steps:
        parts += [f"{stats.decode_tokens_per_second:,.0f} tokens/s"]
        parts += [f"{stats.tokens_per_step:.2f} tokens a step"]
    if sequence.cached_tokens:
        parts += [f"{sequence.cached_tokens:,} cached"]
    ending = {"stop": [], "length": ["cut short"], None: ["stopped"]}[sequence.finish_reason]
    return f"[{', '.join(parts + ending)}]"
