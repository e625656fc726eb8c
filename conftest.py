"""The names that docstrings' examples take for granted, and what `-m accelerator` collects."""

from pathlib import Path
from typing import Any

import pytest


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace: dict[str, Any]) -> None:
    import jax
    import numpy as np
    import optax

    import jaxsparse as js

    doctest_namespace.update(jax=jax, jnp=jax.numpy, js=js, np=np, optax=optax)


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Leaves out the files and folders without the marker, whose imports may not be installed."""
    if config.option.markexpr != "accelerator":
        return None
    if not collection_path.is_relative_to(config.rootpath / "tests"):
        return True  # Virtual environments hold other projects' tests.
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    tests = (file for file in files if file.match("test_*.py"))
    return None if any("mark.accelerator" in file.read_text("utf-8") for file in tests) else True
