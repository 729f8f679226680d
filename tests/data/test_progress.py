import sys

from mlx_mlm.common import progress


def test_without_a_terminal_progress_is_occasional_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", iter(range(0, 100, 4)).__next__)
    with progress.progress("Work", 6) as advance:
        for _ in range(6):
            advance(1)
    assert capsys.readouterr() == ("", "Work: 50%, about 12 s left\n")


def test_on_a_terminal_the_bar_shows_a_name_as_typed(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress("[red]notes", 2) as advance:
        advance(1)
    out, err = capsys.readouterr()
    assert not out and "[red]notes" in err and "50%" in err
