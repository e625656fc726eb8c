"""The packages that come with the extras `hf` and `onnx`."""

import importlib
from typing import Any


def require(name: str, purpose: str, extra: str = "hf") -> Any:
    """Imports a package of an extra, or says how to get it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {name}. Install jaxsparse with its extra: `pip install '.[{extra}]'` "
            "in its source folder.",
            name=name,
        ) from error
