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


def test_a_log_gets_lines_on_request(monkeypatch, capsys, caplog):
    clock = itertools.count(step=10)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    work()
    name = r"[red]{x}\x1b[2J"
    lines = [f"{name}: 33%", f"{name}: 100%, 0:00:00 left in this stage ({name})"]
    assert not capsys.readouterr().err
    with caplog.at_level("INFO", "jaxsparse"):
        work()
        work(quiet=True)
    assert caplog.messages == lines
    with progress.logged_progress():
        work()
    assert capsys.readouterr().err.splitlines() == lines


def test_the_first_estimate_leaves_out_restored_work_and_compilation(monkeypatch, caplog):
    now = [0]
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    block = [6, 6, 48]
    restored = [0] * 4
    compiling = [100 + seconds for seconds in block]
    costs = restored + compiling + 9 * block
    with caplog.at_level("INFO", "jaxsparse"), progress.progress("", 34, cycle=3) as advance:
        for seconds in costs:
            now[0] += seconds
            advance(restored=not seconds)
    first = next(line for line in caplog.messages if "left" in line)
    assert first == ": 29%, 0:08:00 left in this stage"  # Eight blocks of a minute.


@pytest.mark.parametrize(
    ("seconds", "costs", "first_line"),
    [
        ([106, 10, 40, 80, 160], [3, 5, 20, 40, 80], ": 40%, 0:04:40"),  # Ever wider layers.
        ([1, 1, 100, 10, 10, 10], [0, 0, 1, 1, 1, 1], ": 67%, 0:00:20"),  # No work at first.
        ([100, 100, 10, 10, 10], [1, 0, 1, 1, 1], ": 60%, 0:00:20"),  # A second shape compiles.
    ],
)
def test_steps_of_unequal_cost_are_weighted(monkeypatch, caplog, seconds, costs, first_line):
    now = [0]
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    with (
        caplog.at_level("INFO", "jaxsparse"),
        progress.progress("", len(costs), costs=costs) as advance,
    ):
        for each in seconds:
            now[0] += each
            advance()
    estimates = [line for line in caplog.messages if "left" in line]
    assert estimates[0] == f"{first_line} left in this stage"
