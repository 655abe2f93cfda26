import sys

import tqdm

from specformer_jax.cli.progress import Lines, show_progress
from specformer_jax.cli.terminal import explain_wait, say


def test_lines_are_occasional_and_leave_resumed_work_out_of_the_pace(capsys):
    progress = Lines(clock=iter(range(0, 100, 10)).__next__)
    for done in range(95, 101):
        progress("Training", done, 100, f"loss {done}")
    assert capsys.readouterr().err.splitlines() == [
        "Training: 95/100  loss 95",
        "Training: 98/100, 0:00:20 left  loss 98",
        "Training: 100/100 in 0:00:50  loss 100",
    ]


def test_time_before_the_count_moves_is_left_out_of_the_pace(capsys):
    progress = Lines(clock=iter([0, 20, 30, 50]).__next__)
    for done in (0, 0, 1, 3):
        progress("Distilling", done, 3)
    assert capsys.readouterr().err.splitlines()[1:] == [
        "Distilling: 1/3, 0:00:20 left",
        "Distilling: 3/3 in 0:00:50",
    ]


def test_bars_show_text_that_looks_like_markup_as_it_is(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with show_progress() as progress:
        progress("[/a]", 0, 4)
        progress("[/a]", 1, 4, "[/b]")
    screen = capsys.readouterr().err
    assert all(text in screen for text in ("[/a]", "[/b]", "1/4", "left", "\x1b["))


def test_a_wait_shares_the_display_and_takes_in_a_downloads_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with show_progress() as progress, explain_wait("Loading."):
        tqdm.tqdm(desc="Theirs", total=5000, initial=2000, unit="B", unit_scale=True, position=1)
        say("A notice.")
        progress("Training", 0, 4)
    screen = capsys.readouterr().err
    assert all(text in screen for text in ("Loading", "2.00k/5.00k", "A notice.\n", "0/4"))
    assert "Theirs" not in screen
