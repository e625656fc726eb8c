"""The native library: its loading, its settings, its threads and its bounds."""

import concurrent.futures
import dataclasses
import functools
import os
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.sparse import matmul
from jaxsparse.sparse.cpu import build, cores, library
from tests.sparse.products import assert_product, normal, pruned

native_matmul = functools.partial(js.sparse_matmul, implementation="native")


@pytest.fixture
def unloaded(monkeypatch):
    """Makes the next product the first of the process."""
    monkeypatch.setattr(library, "_loaded", None)
    matmul._warn_of_fallback.cache_clear()
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: pytest.fail("registered"))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU needs the kernels")
def test_without_a_build_the_first_product_warns_and_all_are_right(unloaded, monkeypatch):
    monkeypatch.setattr(build, "library_name", lambda: "absent.so")
    dense, x = pruned(20, 6, density=0.5), normal(20)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_product(js.sparse_matmul(x, js.to_sparse(dense)), x, dense)
    (warning,) = caught
    assert "python -m jaxsparse.sparse.cpu" in str(warning.message)
    assert warning.filename == __file__
    with pytest.raises(RuntimeError, match=r"not built.*python -m jaxsparse\.sparse\.cpu"):
        native_matmul(x, js.to_sparse(dense))


@pytest.mark.parametrize("installed", [(0, 0), (1, 99)])
def test_a_library_for_another_jaxlib_is_never_registered(
    kernels, unloaded, installed, monkeypatch
):
    monkeypatch.setattr(library, "_installed_ffi_version", lambda: installed)
    assert "this jaxlib has {}.{}".format(*installed) in library.problem()


def test_a_file_that_is_no_library(unloaded, monkeypatch):
    monkeypatch.setattr(build, "library_name", lambda: "build.py")
    assert "cannot be loaded" in library.problem()


def test_a_missing_compiler_is_named_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build.BuildError, match="'no-such-compiler'"):
        build.build_library(tmp_path)
    assert not list(tmp_path.iterdir())


def test_wrong_settings(configure):
    with pytest.raises(ValueError, match=r"'sse', but this CPU has .*portable"):
        configure(instruction_set="sse")
    with pytest.raises(ValueError, match="JAXSPARSE_NUM_THREADS is 'all'"):
        configure(instruction_set="", num_threads="all")


QUOTAS = {
    "no control groups": ("", {}, 64),
    "v2 without a limit": ("0::/", {"cpu.max": "max 100000"}, 64),
    "v2": ("0::/", {"cpu.max": "250000 100000"}, 3),
    "v2, more than there is": ("0::/", {"cpu.max": "9000000 100000"}, 64),
    "v2, on a parent": ("0::/a/b", {"a/cpu.max": "20000 100000", "a/b/cpu.max": "max 100000"}, 1),
    "v1 without a limit": (
        "1:cpu:/",
        {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
        64,
    ),
    "v1, with the group as the root": (
        "3:cpuset:/docker/x\n2:cpu,cpuacct:/docker/x\n0::/",
        {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
        4,
    ),
}


@pytest.mark.parametrize("case", QUOTAS)
def test_the_threads_follow_a_containers_quota(case, tmp_path, monkeypatch):
    groups, limits, expected = QUOTAS[case]
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    if groups:
        files["proc/self/cgroup"] = groups
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cores.usable_cores(tmp_path) == expected


@pytest.mark.parametrize("density", [0.06, 0.5])
@pytest.mark.parametrize("rows", [1, 20])
def test_tampered_arrays_are_read_within_bounds(rows, density, configure):
    """Offsets of 2³¹ would crash. `nox -s sanitizers` finds reads that are just outside."""
    random = np.random.default_rng(0)
    weight = js.to_sparse(np.sign(pruned(70, 30, density=density)))

    def noise(array):
        limits = np.iinfo(array.dtype)
        return random.integers(limits.min, limits.max, array.shape, array.dtype)

    for name in library.instruction_sets():
        configure(instruction_set=name)
        for field in ("positions", "offsets"):
            tampered = dataclasses.replace(weight, **{field: noise(getattr(weight, field))})
            y = np.asarray(native_matmul(np.ones((rows, 70), np.float32), tampered))
            # Every value is 0 or ±1, and so is every input: nothing else was added up.
            assert (y == y.round()).all()
            assert abs(y).max() <= weight.values.size


def test_the_handler_checks_sizes_itself(kernels):
    weight = js.to_sparse(pruned(70, 30, density=0.5))
    call = jax.ffi.ffi_call(library.TARGET, jax.ShapeDtypeStruct((1, 3000), np.float32))
    operands = weight.values, weight.positions, weight.offsets, weight.offsets
    with pytest.raises(Exception, match="do not fit its product"):
        call(normal(70), np.int32(0), *operands).block_until_ready()


@pytest.mark.parametrize("rows", [1, 70])
def test_the_number_of_threads_does_not_change_the_result(rows, configure):
    x, weight = normal(rows, 300), js.to_sparse(pruned(300, 500, density=0.5))
    results = []
    for threads in (1, 5):
        configure(num_threads=threads)
        results.append(np.asarray(native_matmul(x, weight)))
    np.testing.assert_array_equal(*results)


def test_calls_from_several_threads(configure):
    configure(num_threads=3)
    dense = pruned(300, 500, density=0.5)
    weight = js.to_sparse(dense)

    def work(seed):
        for x in normal(10, 2, 300, seed=seed):
            assert_product(native_matmul(x, weight), x, dense)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads Linux's thread states")
def test_helper_threads_sleep_when_idle(configure):
    configure(num_threads=3)
    native_matmul(normal(300), js.to_sparse(pruned(300, 500, density=0.5))).block_until_ready()
    tasks = Path("/proc/self/task").iterdir()
    helpers = [task for task in tasks if (task / "comm").read_text() == "jaxsparse\n"]
    assert len(helpers) >= 2

    def activity():
        time.sleep(0.1)
        lines = [line for task in helpers for line in (task / "status").read_text().splitlines()]
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    # On a busy machine, a helper may have to wait for a core before it can go to sleep.
    assert any(
        (before := activity()) == activity() and "running" not in str(before) for _ in range(50)
    )
