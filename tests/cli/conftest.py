import collections
import shlex

import pytest

from jaxsparse.cli import main
from jaxsparse.core import progress
from tests.cli.helpers import LLAMA, snapshot, tensors_of, write_folder

Result = collections.namedtuple("Result", ["status", "out", "err"])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a temporary folder, and checks its status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(progress, "LOG_SECONDS", float("inf"))

    def run(line, status=0):
        result = Result(main(shlex.split(line)), *capsys.readouterr())
        assert result.status == status, result
        return result

    return run


@pytest.fixture
def refused(run, tmp_path):
    """Runs a mistaken command, which must print one line and change nothing. Gives the line."""

    def refused(line):
        before = snapshot(tmp_path)
        result = run(line, status=2)
        assert (result.out, result.err.count("\n")) == ("", 1)
        assert snapshot(tmp_path) == before
        return result.err

    return refused


@pytest.fixture
def llama(tmp_path):
    """The tensors of the folder `llama`, which has two shards."""
    tensors = tensors_of(LLAMA, "bfloat16")
    write_folder(tmp_path / "llama", tensors, {"model_type": "llama"}, shards=2)
    return tensors
