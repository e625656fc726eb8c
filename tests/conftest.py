"""Settings for every test: eight CPU devices, quick compilation and repeatable Hypothesis runs."""

import collections
import importlib.util
import math
import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", "8")))

collect_ignore = ["cuda"]  # It needs XLA's CUDA compiler, so it runs only when it is named.


def pytest_configure(config):
    config.addinivalue_line("markers", "accelerator: part of the short run on a GPU or a TPU")
    config.addinivalue_line("markers", "slow: left out by `nox -s tests`, for `nox -s slow`")
    config.addinivalue_line("markers", "mostly_slow(keep_every): slow, but for every nth case")
    # The arrays are tiny, so compiling is nearly all of the time. A device gets users' settings.
    jax.config.update("jax_disable_most_optimizations", config.option.markexpr != "accelerator")
    if importlib.util.find_spec("hypothesis"):  # `-m accelerator` runs without it.
        from hypothesis import HealthCheck, settings

        settings.register_profile(
            "seeded",
            derandomize=True,
            database=None,
            deadline=None,
            max_examples=25,
            suppress_health_check=[HealthCheck.too_slow],
        )
        settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Keeps the first case of a `mostly_slow` test quick, and every nth after it."""
    seen = collections.Counter()
    for item in items:
        mark = item.get_closest_marker("mostly_slow")
        if mark is None or item.get_closest_marker("slow"):
            continue
        test = (item.path, item.originalname)
        if seen[test] % mark.kwargs["keep_every"]:
            item.add_marker(pytest.mark.slow)
        seen[test] += 1


@pytest.fixture(autouse=True, scope="session")
def _skip_meshes_too_large_for_the_machine():
    """A CPU has eight devices here, but an accelerator may be alone."""
    make_mesh = jax.make_mesh

    def make_mesh_or_skip(shape, *args, **kwargs):
        if math.prod(shape) > jax.device_count():
            pytest.skip(f"needs {math.prod(shape)} devices")
        return make_mesh(shape, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "make_mesh", make_mesh_or_skip)
        yield
