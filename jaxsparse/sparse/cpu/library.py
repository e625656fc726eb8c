"""Loads the built kernels, and registers them with XLA if they fit the installed jaxlib."""

import ctypes
import itertools
import os
import re
import threading

import jax

from jaxsparse.core.checks import check_integer
from jaxsparse.core.errors import InputError
from jaxsparse.sparse.cpu import build
from jaxsparse.sparse.cpu.cores import usable_cores

TARGET = "jaxsparse_product"
TRAINING_TARGET = "jaxsparse_training_matmul"
REMEDY = "With GCC or Clang installed, run `python -m jaxsparse.sparse.cpu` to build them."

_lock = threading.Lock()
_loaded: ctypes.CDLL | str | None = None
"""The library, or why there is none, once that is known."""


def problem() -> str | None:
    """Why the kernels cannot be used, or None if they can. The first call loads them."""
    global _loaded
    with _lock:
        if _loaded is None:
            _loaded = _load()
    return _loaded if isinstance(_loaded, str) else None


def require() -> ctypes.CDLL:
    """The library, or an error that says how to get it."""
    reason = problem()
    if reason:
        raise RuntimeError(f"jaxsparse's CPU kernels {reason}. {REMEDY}")
    assert isinstance(_loaded, ctypes.CDLL)
    return _loaded


def instruction_sets() -> list[str]:
    """Those that this CPU has kernels for, the best first."""
    return _instruction_sets(require())


def configure() -> None:
    """Reads the environment's settings again. They apply to compiled programs too."""
    _configure(require())


def _load() -> ctypes.CDLL | str:
    path = build.SOURCES / build.library_name()
    if not path.exists():
        return "are not built"
    try:
        library = ctypes.CDLL(str(path))
        built = library.jaxsparse_ffi_major(), library.jaxsparse_ffi_minor()
        installed = _installed_ffi_version()
    except OSError as error:
        return f"cannot be loaded ({error})"
    # Registering a handler from newer headers stops the whole CPU backend from starting.
    if built[0] != installed[0] or built > installed:
        return (
            f"were built for version {built[0]}.{built[1]} of XLA's FFI, and this jaxlib has "
            f"{installed[0]}.{installed[1]}"
        )
    _configure(library)
    try:
        # Once the backend runs, a handler that it refuses is an error here, and harms nothing.
        jax.local_devices(backend="cpu")
        for target in (TARGET, TRAINING_TARGET):
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library[target]), platform="cpu")
    except RuntimeError as error:
        return f"were refused by JAX ({error})"
    return library


def _installed_ffi_version() -> tuple[int, ...]:
    header = (build.ffi_headers() / "xla/ffi/api/c_api.h").read_text("utf-8")
    numbers = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)
    if len(numbers) != 2:
        raise OSError("jaxlib's headers give no version of the FFI")
    return tuple(map(int, numbers))


def _instruction_sets(library: ctypes.CDLL) -> list[str]:
    library.jaxsparse_instruction_set.restype = ctypes.c_char_p
    names = map(library.jaxsparse_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def _configure(library: ctypes.CDLL) -> None:
    names = _instruction_sets(library)
    name = os.environ.get("JAXSPARSE_INSTRUCTION_SET") or names[0]
    if name not in names:
        raise InputError(
            f"JAXSPARSE_INSTRUCTION_SET is {name!r}, but this CPU has {', '.join(names)}. "
            "Name one of those, or unset it for the best."
        )
    text = os.environ.get("JAXSPARSE_NUM_THREADS") or str(usable_cores())
    if not text.strip().isdecimal():
        raise InputError(
            f"JAXSPARSE_NUM_THREADS is {text!r}, but it must be an integer from 1 to 4096."
        )
    threads = check_integer("JAXSPARSE_NUM_THREADS", int(text), most=4096)
    library.jaxsparse_configure(names.index(name), threads)
