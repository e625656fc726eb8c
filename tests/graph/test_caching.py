import functools
import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxsparse import trace_registry
from jaxsparse.graph import subgraph, tag, used_paths
from tests.graph.helper import assert_close, normal

X = normal(3)
subgraphs = sys.modules[subgraph.__module__]


@pytest.fixture
def counted(monkeypatch):
    """A function, and how often it has been traced and pruned."""
    counts = {"traces": 0, "cuts": 0}
    cut = subgraphs.cut

    def counting_cut(*args, **kwargs):
        counts["cuts"] += 1
        return cut(*args, **kwargs)

    def fn(x, scale=1.0):
        counts["traces"] += 1
        return tag(tag(x * scale + jnp.asarray(np.ones(x.shape)), "h") * 2, "y")

    monkeypatch.setattr(subgraphs, "cut", counting_cut)
    return fn, counts


def test_ten_calls_trace_and_prune_once(counted):
    fn, counts = counted
    for step in range(10):
        assert_close(subgraph(fn, "y")(X + step, step / 2)["y"], (X + step) * step + 2)
    assert counts == {"traces": 1, "cuts": 1}


def test_each_combination_is_pruned_once_and_each_shape_traced_once(counted):
    fn, counts = counted
    for _ in range(3):
        subgraph(fn, "y")(X)
        subgraph(fn, "h")(X)
        subgraph(fn, "y")(X, feed={"h": X})
        subgraph(fn, "y")(X[:2])
    assert counts == {"traces": 2, "cuts": 4}


def test_the_cache_is_bounded_and_keeps_the_latest(counted, monkeypatch):
    monkeypatch.setattr(subgraphs, "CACHE_SIZE", 2)
    fn, counts = counted
    for size in (1, 2, 3, 3, 2, 1):
        jax.eval_shape(lambda size=size: subgraph(fn, "y")(np.ones(size)))
    assert counts == {"traces": 4, "cuts": 4}


def test_the_cache_does_not_keep_a_function_or_its_arrays_alive():
    table = jnp.ones(3)
    g = subgraph(lambda x, table=table: tag(x + table, "y"), "y")
    g(X)
    reference = weakref.ref(table)
    del g, table
    gc.collect()
    assert reference() is None


def test_a_change_of_jax_settings_is_seen():
    g = subgraph(lambda x: tag(x @ x, "y"), "y")
    assert "HIGHEST" not in str(jax.make_jaxpr(lambda x: g(x))(X))
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in str(jax.make_jaxpr(lambda x: g(x))(X))


def test_eager_calls_do_not_compile_an_edited_loop_again(caplog):
    g = subgraph(lambda x: jax.lax.map(lambda v: 2 * tag(jnp.sin(v), "h"), x), "h")
    g(X)
    with jax.log_compiles():
        result = g(X + 1)
    assert "Compiling" not in caplog.text
    assert_close(result["h"], np.sin(X + 1))


def test_depth_meets_no_recursion_limit():
    def deep(params, x):
        w = params["w"]
        for _ in range(2 * sys.getrecursionlimit()):
            w = jax.lax.neg(w)
        return tag(x @ w, "y")

    params = {"w": normal(3, 2)}
    assert used_paths(deep, params, X) == ["w"]
    assert trace_registry(deep, params, X).describe("w", params["w"]).declared
    assert_close(subgraph(deep, "y")(params, X)["y"], X @ params["w"])


class Tagged(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.ones(3))

    def __call__(self, x):
        return tag(x * self.weight[...], "y")


@pytest.mark.parametrize(
    "refer",
    [
        lambda model: model,
        lambda model: model.__call__,
        lambda model: functools.partial(Tagged.__call__, model),
        lambda model: lambda x: model(x),
    ],
    ids=["module", "method", "partial", "closure"],
)
def test_weights_that_change_in_place_are_seen(refer):
    model = Tagged()
    fn = refer(model)
    old = subgraph(fn, "y")
    assert_close(old(X)["y"], X)
    model.weight[...] = jnp.full(3, 2.0)
    assert_close(subgraph(fn, "y")(X)["y"], 2 * X)
    assert_close(old(X)["y"], 2 * X)
