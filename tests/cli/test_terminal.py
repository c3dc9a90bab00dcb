"""Progress as it reads in a log file."""

from drafthead.cli import terminal


def test_no_time_left_is_given_before_the_speed_is_known(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "LOG_INTERVAL_SECONDS", -1)
    with terminal.TerminalProgress().task("Caching", 4) as advance:
        advance(1, "")
        advance(1, "")
    first, second, _ = capsys.readouterr().err.splitlines()
    assert first.startswith("Caching: 25%, after ")
    assert second.startswith("Caching: 50%, ")
    assert second.endswith(" left")
