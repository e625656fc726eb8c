"""The names that the examples in docstrings take for granted."""

from typing import Any

import pytest


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace: dict[str, Any]) -> None:
    import jax
    import numpy as np
    import optax

    import jaxsparse as js

    doctest_namespace.update(jax=jax, jnp=jax.numpy, js=js, np=np, optax=optax)
