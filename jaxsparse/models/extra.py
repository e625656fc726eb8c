"""The packages that come with the extra `hf`."""

import importlib
from typing import Any


def require(name: str, purpose: str) -> Any:
    """Imports a package of the extra, or says how to get it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {name}. Install jaxsparse with its extra: `pip install '.[hf]'` in "
            "its source folder.",
            name=name,
        ) from error
