import io
import itertools
import re
import shutil
import signal
import sys

import pytest

from specformer_jax import Sampling
from specformer_jax.cli.streaming import GREEN, PLAIN
from specformer_jax.engine.core import EngineCore

SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def chat(on_tiny_model, monkeypatch):
    def run(text, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
        return on_tiny_model("chat", "--max-new-tokens", 12, *flags)

    return run


@pytest.fixture
def type_in(on_tiny_model, monkeypatch, tmp_path):
    """Chats at a terminal. An exception among the lines stands for the key that raises it."""

    def run(*lines):
        keys = iter([*lines, EOFError])

        def read(prompt=""):
            if isinstance(line := next(keys), str):
                return line
            raise line

        monkeypatch.setattr(sys, "stdin", io.StringIO())
        monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
        monkeypatch.setattr("builtins.input", read)
        monkeypatch.setattr("specformer_jax.cli.questions.cache_dir", tmp_path.joinpath)
        return on_tiny_model("chat", "--max-new-tokens", 12)

    return run


def turns(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]


def answer(engine, messages, **sampling):
    return engine.generate([messages], Sampling(**{"max_new_tokens": 12, "seed": 0, **sampling}))[0]


def press_ctrl_c(monkeypatch, at_steps, times=1):
    step, steps = EngineCore.step, itertools.count()

    def pressing(engine):
        for _ in range(times if next(steps) in at_steps else 0):
            signal.raise_signal(signal.SIGINT)
        return step(engine)

    monkeypatch.setattr(EngineCore, "step", pressing)


def test_piped_lines_are_one_conversation_whose_turns_stay_cached(chat, engine):
    first = answer(engine, [SYSTEM, *turns("Hi")], temperature=1, seed=5)
    second = answer(engine, [SYSTEM, *turns("Hi", first.text, "/clear")], temperature=1, seed=6)
    engine.core.reset_prefix_cache()
    flags = "--system", SYSTEM["content"], "--temperature", 1, "--seed", 5
    result = chat(b"\xef\xbb\xbfHi\r\n\n/clear", *flags)
    assert result[:2] == (0, f"{first.text}\n{second.text}\n")
    assert result.stderr.count("tokens/s") == 2
    [cached] = re.findall(r"(\d+) cached", result.stderr)
    assert int(cached) == (first.prompt_tokens + len(first.token_ids) - 1) // 32 * 32 > 0


def test_exactly_the_drafted_tokens_are_coloured(chat, engine):
    # A penalty below 1 makes it repeat itself, which lookup foresees.
    expected = answer(engine, turns("Hi"), max_new_tokens=60, repetition_penalty=0.5)
    flags = "--max-new-tokens", 60, "--repetition-penalty", 0.5
    shown = chat(b"Hi", "--show-drafts", *flags).stdout
    assert shown.replace(GREEN, "").replace(PLAIN, "") == f"{expected.text}\n"
    coloured = [piece.partition(PLAIN)[0] for piece in shown.split(GREEN)[1:]]
    assert len("".join(coloured)) == expected.accepted_drafts > 0  # A token is a letter.


def test_ctrl_c_ends_an_answer_and_the_chat_goes_on_from_it(chat, engine, monkeypatch):
    question = "Tell me of the tides, please"  # It fills a page.
    first = answer(engine, turns(question)).text[0]
    second = answer(engine, turns(question, first, "More")).text
    engine.core.reset_prefix_cache()
    press_ctrl_c(monkeypatch, {1})  # In the prompt's second chunk.
    result = chat(f"{question}\nMore\n".encode())
    assert result[:2] == (0, f"{first}\n{second}\n") and "[1 token, " in result.stderr
    assert "cached" in result.last_line


def test_a_second_ctrl_c_drops_the_message(chat, engine, monkeypatch):
    expected = answer(engine, turns("More")).text
    press_ctrl_c(monkeypatch, {0}, times=2)
    assert chat(b"Hi\nMore\n")[:2] == (0, f"{expected}\n")


def test_piped_lines_may_be_utf16(chat):
    assert chat("Café?\r\n".encode("utf-16")).stdout == chat("Café?".encode()).stdout != ""


def test_ctrl_c_in_two_answers_in_a_row_ends_a_piped_chat(chat, monkeypatch):
    press_ctrl_c(monkeypatch, {0, 1})
    assert chat(b"a\nb\nc\n").code == 130


def test_early_turns_give_way_and_the_system_message_stays(chat, engine):
    question = "x" * 90
    expected = answer(engine, [SYSTEM, *turns(question)]).text
    result = chat(f"{question}\n{question}\n".encode(), "--system", SYSTEM["content"])
    assert result.stdout == f"{expected}\n" * 2 and "Forgot the first 1 exchange" in result.stderr


def test_at_a_terminal_mistakes_and_commands_leave_the_chat_running(type_in, engine):
    first = answer(engine, turns("Hi")).text
    second = answer(engine, turns("Hi", first, "More")).text
    lines = "Hi", KeyboardInterrupt, "", "x" * 300, "/nonsense", "More", "/clear", "Hi", "/drafts"
    undecodable = UnicodeDecodeError("utf-8", b"\xe9", 0, 1, "invalid byte")
    result = type_in(undecodable, *lines, "/exit", "Unread")
    assert result[:2] == (0, f"{first}\n{second}\n{first}\n")
    assert "Error: Your message: the prompt has" in result.stderr and "are green" in result.stderr
    assert "Error: that line is not utf-8" in result.stderr


@pytest.mark.parametrize(
    ("text", "message"), [(b"\n\xff\n", "line 2: this is not UTF-8"), (b"x" * 300, "--max-length")]
)
def test_a_bad_piped_line_ends_the_chat(chat, text, message):
    result = chat(text)
    assert result.code == 1 and message in result.last_line


def test_a_model_without_a_chat_template_is_refused(specformer, tiny_model, tmp_path):
    shutil.copytree(tiny_model, "base", ignore=shutil.ignore_patterns("*token*"))
    result = specformer("chat", "--model", "base", "--head", "none")
    assert result.code == 1 and "no chat template" in result.last_line
