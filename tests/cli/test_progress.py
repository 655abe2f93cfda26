import sys

from specformer_jax.cli.progress import Lines, show_progress
from specformer_jax.cli.terminal import explain_wait, say
from specformer_jax.files.hub import fetch_folder
from tests.support.stand_in_hub import stand_in_hub


def lines_of(capsys, task, total, done_by_second):
    progress = Lines(clock=lambda: now)
    for now, done in done_by_second.items():  # noqa: B007
        progress(task, done, total)
    return capsys.readouterr().err.splitlines()


def test_lines_are_occasional_and_leave_resumed_work_out_of_the_pace(capsys):
    assert lines_of(capsys, "Training", 100, {10 * n: 95 + n for n in range(6)}) == [
        "Training: 95/100",
        "Training: 98/100, 0:00:20 left",
        "Training: 100/100 in 0:00:50",
    ]


def test_time_before_the_count_moves_is_left_out_of_the_pace(capsys):
    assert lines_of(capsys, "Distilling", 4, {0: 0, 500: 1, 600: 2, 800: 4})[2:] == [
        "Distilling: 2/4, 0:03:20 left",
        "Distilling: 4/4 in 0:13:20",
    ]


def test_a_total_that_is_revised_keeps_the_time_left(capsys):
    progress = Lines(clock=lambda: 60 * done)
    for done in range(4):
        progress("Distilling", done, 10 + done)
    assert capsys.readouterr().err.endswith("Distilling: 3/13, 0:10:00 left\n")


def test_bars_show_text_that_looks_like_markup_as_it_is(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with show_progress() as progress:
        progress("[/a]", 0, 4)
        progress("[/a]", 1, 4)
        progress("[/a]", 2, 4, "[/b]")
    screen = capsys.readouterr().err
    assert all(text in screen for text in ("[/a]", "[/b]", "2/4", "left", "\x1b["))


def test_a_wait_shares_the_display_and_takes_in_a_downloads_bar(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.add("lab/tiny", {"config.json": b"{}".ljust(5000)})
        with show_progress() as progress, explain_wait("Loading."):
            fetch_folder("lab/tiny", what="model", weights=False)
            say("A notice.")
            progress("Training", 0, 4)
    screen = capsys.readouterr().err
    assert all(text in screen for text in ("Loading", "5.0 kB of 5.0 kB", "A notice.\n", "0/4"))
    assert "Fetching" not in screen
