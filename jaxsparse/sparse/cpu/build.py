"""Compiles the kernels.

The package's build hook and the noxfile run this file before anything is installed, so it imports
only the standard library.
"""

import concurrent.futures
import hashlib
import importlib.util
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent

_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-pthread"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mpopcnt"]
_AVX512 = [*_AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vbmi2"))]
# By the macro that a compiler defines for its target. product.cc asks the CPU for the same.
_INSTRUCTION_SETS: dict[str, dict[str, list[str]]] = {
    "__x86_64__": {"avx2": _AVX2, "avx512": _AVX512},
    "__aarch64__": {"neon": []},
}


class BuildError(RuntimeError):
    """There is no compiler, or it failed."""


def library_name() -> str:
    """The library's file name. It follows the source, so that a stale build is never loaded."""
    files = sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")])
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files))
    return f"kernels-{digest.hexdigest()[:12]}.so"


def ffi_headers() -> Path:
    """The installed jaxlib's folder of headers."""
    spec = importlib.util.find_spec("jaxlib")
    if spec is None or not spec.submodule_search_locations:
        raise BuildError("The kernels need the headers of jaxlib, which is not installed.")
    return Path(spec.submodule_search_locations[0]) / "include"


def build_library(folder: Path, flags: Sequence[str] = ()) -> Path:
    """Builds the shared library into `folder`, in place of any earlier one."""
    library = folder / library_name()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / library.name
        link(SOURCES / "ffi.cc", built, ["-isystem", str(ffi_headers()), *flags], shared=True)
        for earlier in folder.glob("kernels-*.so"):
            earlier.unlink()
        built.replace(library)
    return library


def link(
    main: Path,
    output: Path,
    flags: Sequence[str] = (),
    *,
    compiler: str | None = None,
    shared: bool = False,
) -> None:
    """Compiles `main` and the kernels into `output`, with `compiler`, `$CXX` or `c++`."""
    command = [*shlex.split(compiler or os.environ.get("CXX") or "c++"), *_FLAGS, *flags]
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull]).split()
    # The portable objects come first, so the linker takes their copy of any inline function.
    sets: dict[str, list[str]] = {"portable": []}
    for macro, more in _INSTRUCTION_SETS.items():
        sets |= more if macro in macros else {}
    units = [[str(main)], [str(SOURCES / "product.cc")], [str(SOURCES / "training.cc")]]
    for name, options in sets.items():
        defines = [
            f"-DJAXSPARSE_{name.upper()}",
            f"-DJAXSPARSE_KERNELS={name}_kernels",
            f"-DJAXSPARSE_TRAINING_KERNELS={name}_training_kernels",
        ]
        for source in ("kernels.cc", "training_kernels.cc"):
            units.append([*options, *defines, str(SOURCES / source)])
    with tempfile.TemporaryDirectory() as scratch:
        objects = [str(Path(scratch) / f"{number}.o") for number in range(len(units))]
        compiles = [
            [*command, f"-I{SOURCES}", "-c", *unit, "-o", target]
            for unit, target in zip(units, objects, strict=True)
        ]
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_run, compiles))
        _run([*command, *(["-shared"] if shared else []), *objects, "-o", str(output)])


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise BuildError(
            f"Cannot run the C++ compiler {command[0]!r}: {error.strerror}. "
            "Install GCC or Clang, or name one in CXX."
        ) from None
    if result.returncode:
        raise BuildError(f"{shlex.join(command)} failed:\n{result.stderr}")
    return result.stdout
