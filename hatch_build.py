"""Compiles the CPU kernels into the wheel, or beside their source for an editable install."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "jaxsparse/sparse/cpu"


class KernelsHook(BuildHookInterface):
    """Without a working compiler the build goes on, and sparse products run in plain JAX."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Importing the package would need its dependencies.
        build = runpy.run_path(str(Path(self.root, FOLDER, "build.py")))
        self.scratch = tempfile.TemporaryDirectory()
        editable = version == "editable"
        try:
            library = build["build_library"](
                build["SOURCES"] if editable else Path(self.scratch.name)
            )
        except build["BuildError"] as error:
            self.app.display_warning(f"jaxsparse is built without its CPU kernels. {error}")
            return
        if not editable:
            build_data["force_include"][str(library)] = f"{FOLDER}/{library.name}"
            # ctypes loads the library, so one wheel serves every Python.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(tag=f"py3-none-{platform}", pure_python=False)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
