"""What tests and docstrings' examples take for granted, and what `-m accelerator` collects."""

from collections.abc import Iterator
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


@pytest.fixture(autouse=True)
def _doctest_folder(request: pytest.FixtureRequest) -> None:
    """Examples that use files run in an empty folder, where the Hub's names are tiny models."""
    if not isinstance(request.node, pytest.DoctestItem):
        return
    if not request.node.name.startswith(("jaxsparse.models", "jaxsparse.storage")):
        return
    from tests.models.helpers import copy_encoder, copy_model

    folder = request.getfixturevalue("tmp_path")
    request.getfixturevalue("monkeypatch").chdir(folder)
    copy_model("gpt2", folder / "distilbert").rename("distilbert/distilgpt2")
    classifier = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    copy_encoder("classifier", folder / "distilbert").rename(classifier)
    embedder = copy_encoder("embedder", folder / "sentence-transformers")
    embedder.rename("sentence-transformers/all-MiniLM-L12-v2")


@pytest.fixture(autouse=True, scope="session")
def _no_timing() -> Iterator[None]:
    """`accelerate` times the layers that are in doubt, but no test may rest on a clock."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxsparse.sparse.speed.time_ratio", lambda mask, _: 0.9 * mask.mean())
        yield


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Leaves out the files and folders without the marker, whose imports may not be installed."""
    if config.option.markexpr != "accelerator":
        return None
    if not collection_path.is_relative_to(config.rootpath / "tests"):
        return True  # Virtual environments hold other projects' tests.
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    tests = (file for file in files if file.match("test_*.py"))
    return None if any("mark.accelerator" in file.read_text("utf-8") for file in tests) else True
