"""Fixtures for the tests that need the CPU kernels."""

import os

import jax
import pytest

from jaxsparse.sparse.cpu import library


@pytest.fixture
def kernels():
    """Skips where the kernels are not built, except in CI, which sets JAXSPARSE_REQUIRE_KERNELS."""
    problem = library.problem() if jax.default_backend() == "cpu" else "do not run on this device"
    if problem:
        stop = pytest.fail if os.environ.get("JAXSPARSE_REQUIRE_KERNELS") else pytest.skip
        stop(f"The CPU kernels {problem}. {library.REMEDY}")


@pytest.fixture(params=["native", "xla"])
def implementation(request):
    if request.param == "native":
        request.getfixturevalue("kernels")
    return request.param


@pytest.fixture
def configure(kernels):
    """Sets JAXSPARSE_<NAME> for the kernels, until the test ends."""
    with pytest.MonkeyPatch.context() as patch:

        def configure(**settings):
            for name, value in settings.items():
                patch.setenv(f"JAXSPARSE_{name.upper()}", str(value))
            library.configure()

        yield configure
    library.configure()
