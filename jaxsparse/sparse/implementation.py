"""The choice between the CPU kernels and plain JAX."""

from typing import Literal

import jax

from jaxsparse.sparse.cpu import library

Implementation = Literal["native", "xla"] | None


def check_implementation(implementation: Implementation) -> None:
    """Refuses one that does not exist, or is missing here."""
    if implementation not in (None, "native", "xla"):
        raise ValueError(
            f"implementation is {implementation!r}, but it must be 'native', 'xla' or None."
        )
    if implementation == "native":
        library.require()


def uses_kernels(implementation: Implementation) -> bool:
    """Whether matmuls on the default device will run in the CPU kernels."""
    if implementation is None:
        return jax.default_backend() == "cpu" and not library.problem()
    return implementation == "native"
