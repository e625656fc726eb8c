"""The project's checks. `nox` lints, type-checks and tests with the Python that runs it."""

import nox

nox.options.default_venv_backend = "uv|venv"
nox.options.sessions = ["lint", "tests"]

PROJECT = nox.project.load_toml("pyproject.toml")["project"]


@nox.session
def lint(session: nox.Session) -> None:
    """Runs ruff on everything, and checks the direction of imports."""
    session.install("ruff~=0.17.8", "import-linter")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "."})


@nox.session
def tests(session: nox.Session) -> None:
    """Type-checks the package and runs the tests, on the newest JAX that this Python has."""
    session.install("--editable", ".[test]", "mypy~=2.5")
    session.run("mypy")
    _pytest(session)


@nox.session(python="3.11")
def oldest(session: nox.Session) -> None:
    """The same, on the lowest version of each dependency that we allow."""
    lowest = [requirement.replace(">=", "==") for requirement in PROJECT["dependencies"]]
    session.install("--editable", ".[test]", "mypy~=2.5", *lowest)
    session.run("mypy")
    _pytest(session)


def _pytest(session: nox.Session) -> None:
    session.run("pytest", "-q", "--numprocesses=auto", "--maxprocesses=8", *session.posargs)
