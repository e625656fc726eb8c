"""The project's checks. `nox` lints, type-checks and tests with the Python that runs it."""

import os
import shutil
from pathlib import Path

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


@nox.session
def docs(session: nox.Session) -> None:
    """Builds the manual and the API reference into build/docs. A warning fails it."""
    session.install(".", "furo", "myst-parser", "sphinx")
    session.run("sphinx-build", "--fail-on-warning", "--fresh-env", "-q", "docs", "build/docs")


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Runs the speed benchmarks, or those named after `--`, and rewrites docs/benchmarks.md."""
    session.install(".[examples]")
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session
def accelerator(session: nox.Session) -> None:
    """Runs the tests, and then the benchmarks, on the GPU or TPU of this machine."""
    session.install("--editable", ".[test]", *_accelerator_packages(session))
    found = "import jax; print(jax.devices()); assert jax.default_backend() != 'cpu'"
    session.run("python", "-c", found)
    settings = {
        # Some tests start JAX in other processes, which need device memory too.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # The tests' tolerances are for float32, and accelerators multiply in less by default.
        "JAX_DEFAULT_MATMUL_PRECISION": "float32",
    }
    session.run("pytest", "-q", "-rs", env=settings)
    session.run("python", "-m", "benchmarks")


def _accelerator_packages(session: nox.Session) -> list[str]:
    """The JAX build for the accelerator: the one named after `--`, or the one that is found."""
    if session.posargs:
        return [f"jax[{session.posargs[0]}]"]
    if shutil.which("nvidia-smi"):
        query = ("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        driver = str(session.run(*query, external=True, silent=True))
        return ["jax[cuda13]" if int(driver.split(".")[0]) >= 580 else "jax[cuda12]"]
    if not (any(Path("/dev").glob("accel[0-9]*")) or "TPU_ACCELERATOR_TYPE" in os.environ):
        session.error(
            "Found no NVIDIA GPU and no TPU. Name JAX's extra yourself, as in "
            "`nox -s accelerator -- tpu`, or use `nox -s tests benchmarks` for the CPU."
        )
    return ["jax[tpu]"]


def _pytest(session: nox.Session) -> None:
    session.run("pytest", "-q", "--numprocesses=auto", "--maxprocesses=8", *session.posargs)
