"""Compiles the CPU kernels into the wheel, or beside their source for an editable install."""

import os
import platform
import re
import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "jaxsparse/sparse/cpu"
OLDEST_MACOS = 11  # jaxlib runs on none before it.


class KernelsHook(BuildHookInterface):
    """Without a working compiler the build goes on, unless JAXSPARSE_REQUIRE_KERNELS is set."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Importing the package would need its dependencies.
        build = runpy.run_path(str(Path(self.root, FOLDER, "build.py")))
        self.scratch = tempfile.TemporaryDirectory()
        editable = version == "editable"
        folder = build["SOURCES"] if editable else Path(self.scratch.name)
        tag, flags = target_platform()
        try:
            library = build["build_library"](folder, flags)
        except build["BuildError"] as error:
            if os.environ.get("JAXSPARSE_REQUIRE_KERNELS"):
                self.scratch.cleanup()
                error.add_note("JAXSPARSE_REQUIRE_KERNELS forbids a build without the CPU kernels.")
                raise
            self.app.display_warning(f"jaxsparse is built without its CPU kernels. {error}")
            return
        if not editable:
            build_data["force_include"][str(library)] = f"{FOLDER}/{library.name}"
            # ctypes loads the library, so one wheel serves every Python.
            build_data.update(tag=f"py3-none-{tag}", pure_python=False)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()


def target_platform() -> tuple[str, list[str]]:
    """The wheel's platform tag, and the compiler flags that make the library fit it."""
    python_platform = sysconfig.get_platform()
    if not python_platform.startswith("macosx"):
        # A Linux wheel fits only the system that built it, until auditwheel has proved more.
        return re.sub(r"[-.]", "_", python_platform), []
    # Python's platform says how Python was built, which may be for two processors or macOS 10.9.
    processor = platform.machine()
    major = _macos_major_version()
    flags = ["-arch", processor, f"-mmacosx-version-min={major}.0"]
    return f"macosx_{major}_0_{processor}", flags


def _macos_major_version() -> int:
    """From macOS 11 on, installers accept only tags whose minor version is 0."""
    target = os.environ.get("MACOSX_DEPLOYMENT_TARGET") or str(OLDEST_MACOS)
    if not re.fullmatch(r"\d+(\.\d+)*", target):
        raise ValueError(
            f"MACOSX_DEPLOYMENT_TARGET is {target!r}, which is no version. "
            "Set it to one such as 14.0, or unset it."
        )
    return max(int(target.split(".")[0]), OLDEST_MACOS)
