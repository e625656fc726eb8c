"""The project's checks. `nox` lints, type-checks and tests with the Python that runs it."""

import os
import runpy
import shutil
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|venv"
nox.options.sessions = ["lint", "tests"]

PROJECT = nox.project.load_toml("pyproject.toml")["project"]
KERNELS = Path("jaxsparse/sparse/cpu")
KERNEL_CHECK = Path("tests/sparse/check_kernels.cc")
CPP_WARNINGS = ["-Wall", "-Wextra", "-Werror"]


@nox.session
def lint(session: nox.Session) -> None:
    """Runs ruff on everything, and checks the direction of imports."""
    session.install("ruff~=0.17.8", "import-linter")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "."})


@nox.session
def tests(session: nox.Session) -> None:
    """Runs mypy and all but the slow tests, on the newest JAX that this Python has."""
    session.install("--editable", ".[test]", "mypy~=2.5")
    session.run("mypy")
    _pytest(session, "not slow")


@nox.session(python="3.11")
def oldest(session: nox.Session) -> None:
    """Runs mypy and all tests on the lowest version of each dependency that we allow."""
    lowest = [requirement.replace(">=", "==") for requirement in PROJECT["dependencies"]]
    session.install("--editable", ".[test]", "mypy~=2.5", *lowest)
    session.run("mypy")
    _pytest(session)


@nox.session
def slow(session: nox.Session) -> None:
    """Runs the slow tests: whole examples, random programs and many combinations of options."""
    session.install("--editable", ".[test]")
    _pytest(session, "slow")


@nox.session
def recipes(session: nox.Session) -> None:
    """Runs the manual's recipes and tutorial, with the libraries that some of them need."""
    # transformers 5 has no Flax models.
    libraries = ["jax2onnx", "keras>=3", "qwix", "transformers<5"]
    session.install("--editable", ".[onnx]", "pytest", *libraries)
    env = {"JAXSPARSE_THIRD_PARTY": "1", "HF_HUB_OFFLINE": "1"}
    pages = "each_recipe or tutorial_runs"
    session.run("pytest", "-q", "tests/test_manual.py", "-k", pages, env=env)
    session.run("pytest", "-q", "tests/ir/test_frozen.py", "-k", "jax2onnx", env=env)


@nox.session
def cpp(session: nox.Session) -> None:
    """Checks the format of the C++, and compiles it with warnings as errors."""
    session.install("--no-deps", "clang-format~=23.1", "jaxlib")
    sources = [*KERNELS.glob("*.cc"), *KERNELS.glob("*.h"), KERNEL_CHECK]
    session.run("clang-format", "--dry-run", "--Werror", *sources)
    build = (
        f"import pathlib, runpy; build = runpy.run_path('{KERNELS}/build.py')['build_library']; "
        f"build(pathlib.Path({session.create_tmp()!r}), {CPP_WARNINGS})"
    )
    session.run("python", "-c", build)


@nox.session(python=False)
def neon(session: nox.Session) -> None:
    """Runs the Arm kernels in an emulator. It needs g++-aarch64-linux-gnu and qemu-user."""
    program = _build_kernel_check(session, ["-static"], compiler="aarch64-linux-gnu-g++")
    session.run("qemu-aarch64", program)


@nox.session(python=False)
def sanitizers(session: nox.Session) -> None:
    """Runs this CPU's kernels under AddressSanitizer and UndefinedBehaviorSanitizer."""
    flags = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    session.run(_build_kernel_check(session, flags))


@nox.session
def install(session: nox.Session) -> None:
    """Installs from an sdist as a user would, first without a compiler and then with one."""
    folder = Path(session.create_tmp()).resolve()
    session.install("build", "pip", *PROJECT["dependencies"])
    session.run("python", "-m", "build", "--sdist", "--outdir", folder, silent=True)
    sdist = max(folder.glob("*.tar.gz"), key=os.path.getmtime)
    product = (
        "import numpy as np, jaxsparse as js; "
        "print(js.sparse_matmul(np.ones(2), js.to_sparse(np.eye(2))))"
    )
    for compiler, falls_back in (("no-such-compiler", True), ("c++", False)):
        options = ("--force-reinstall", "--no-deps", "--no-cache-dir")
        env = {"CXX": compiler, "JAXSPARSE_REQUIRE_KERNELS": None}
        session.run("pip", "install", *options, sdist, env=env, silent=True)
        printed = str(session.run("python", "-I", "-c", product, silent=True))
        if "[1. 1.]" not in printed or ("plain JAX" in printed) != falls_back:
            session.error(f"With CXX={compiler}, a matmul printed:\n{printed}")


@nox.session
def cuda_compile(session: nox.Session) -> None:
    """Compiles the jittable functions for an H100 and checks the result. It needs Linux, no GPU."""
    session.install(".", "pytest", "nvidia-cuda-nvcc>=13,<14")  # For ptxas and libdevice.
    found = session.run("python", "-c", "import jax; print(jax.__version__)", silent=True)
    plugins = (f"jax-cuda13-{part}=={str(found).split()[-1]}" for part in ("pjrt", "plugin"))
    session.install("--no-deps", *plugins)  # Compiling needs none of CUDA's libraries.
    session.run("pytest", "-q", "tests/cuda", *session.posargs, env={"JAX_PLATFORMS": "cpu"})


@nox.session
def docs(session: nox.Session) -> None:
    """Builds the manual and the API reference into build/docs. A warning fails it."""
    session.install(".", "furo", "myst-parser", "sphinx")
    session.run("sphinx-build", "--fail-on-warning", "--fresh-env", "-q", "docs", "build/docs")


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Runs the speed benchmarks, or those named after `--`, and rewrites docs/results.md."""
    session.install(".[examples,plot]")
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


def _pytest(session: nox.Session, markers: str = "") -> None:
    parallel = ("--numprocesses=auto", "--maxprocesses=8")
    session.run("pytest", "-q", "-m", markers, *parallel, *session.posargs)


def _build_kernel_check(
    session: nox.Session, flags: list[str], compiler: str | None = None
) -> Path:
    program = session.cache_dir / session.name
    link = runpy.run_path(str(KERNELS / "build.py"))["link"]
    link(KERNEL_CHECK, program, [*CPP_WARNINGS, *flags], compiler=compiler)
    return program
