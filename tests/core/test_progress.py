import io

import pytest
import rich.console

from jaxsparse.core import progress

NAME = "[red]{x}\x1b[2J"


def work(**options):
    with progress.progress(NAME, 3, **options) as advance:
        advance()
        advance(2, note=NAME)


def test_a_terminal_gets_a_bar_whose_words_stay_text(monkeypatch):
    screen = io.StringIO()
    console = rich.console.Console(file=screen, force_terminal=True, force_interactive=True)
    monkeypatch.setattr(rich.console, "Console", lambda **_: console)
    work(quiet=True)
    assert not screen.getvalue()
    work()
    last = screen.getvalue().rpartition("3/3")[2]
    assert "0:00:00" in last
    assert r"[red]{x}\x1b[2J" in last
    assert "\x1b[2J" not in screen.getvalue()


@pytest.mark.parametrize("log", [True, False])
def test_a_log_gets_lines_on_request(log, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    work(log=log)
    lines = [r"[red]{x}\x1b[2J: 33%", r"[red]{x}\x1b[2J: 100% [red]{x}\x1b[2J"]
    assert capsys.readouterr().err.splitlines() == lines * log
