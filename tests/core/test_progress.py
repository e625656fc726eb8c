import io
import itertools
import types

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
    clock = itertools.count(step=10)  # Each report reads it twice.
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    work(log=log)
    name = r"[red]{x}\x1b[2J"
    lines = [f"{name}: 33%, 0:00:40 left", f"{name}: 100%, 0:00:00 left {name}"]
    assert capsys.readouterr().err.splitlines() == lines * log
    with progress.logged_progress():
        work()
    assert capsys.readouterr().err.splitlines() == lines
