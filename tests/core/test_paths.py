import collections
import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from flax.core import FrozenDict

import jaxsparse as js
from jaxsparse.core.paths import replace_leaves

ONE = np.ones((2, 2), np.float32)


class Tied(nnx.Module):
    def __init__(self):
        self.second = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
        self.first = self.second


def test_containers():
    tree = {"a": FrozenDict({"b": [ONE, None, (ONE,)]}), "c": {3: ONE}}
    assert js.paths(tree) == ["a/b/0", "a/b/2/0", "c/3"]


def test_boxes_are_known_by_type_and_not_by_name():
    tree = {
        "a": nn.Partitioned(ONE, ("x", None)),
        "b": nnx.Param(ONE),
        "c": {"value": ONE},
        "d": nnx.Param({"value": ONE}),
    }
    assert js.paths(tree) == ["a", "b", "c/value", "d/value"]


def test_replacing_keeps_boxes_and_their_metadata():
    new = replace_leaves({"a": nn.Partitioned(ONE, ("x", None))}, {"a": 2 * ONE})["a"]
    assert (new.names, new.value[0, 0]) == (("x", None), 2)


def test_two_leaves_with_one_path_are_refused():
    with pytest.raises(ValueError, match="Two leaves have the path 'a/b'"):
        js.paths({"a": {"b": ONE}, "a/b": ONE})


def test_a_node_without_keys_is_numbered():
    @dataclasses.dataclass
    class Pair:
        items: tuple

    jax.tree_util.register_pytree_node(Pair, lambda p: (p.items, None), lambda _, c: Pair(c))
    assert js.paths({"p": Pair((ONE, ONE))}) == ["p/0", "p/1"]


@pytest.mark.parametrize("prefix", ["", "model/"])
def test_shared_variables_have_one_path_and_stay_shared(prefix):
    model = Tied()
    tree = {"model": model} if prefix else model
    assert js.paths(tree) == [f"{prefix}first/kernel"]
    pruned, masks = js.prune(tree, js.Unstructured(0.5))
    pruned = pruned["model"] if prefix else pruned
    assert list(masks) == [f"{prefix}first/kernel"]
    assert pruned.first is pruned.second
    assert js.density(pruned.second.kernel) == 0.5
    assert js.density(model) == 1


def test_a_shared_variable_has_the_path_that_nnx_gives_it_in_any_container():
    model = nnx.Module()
    shared = nnx.Param(ONE)
    model.tables = nnx.data(collections.OrderedDict(z=shared, a=shared))
    ((keys, _),) = nnx.to_flat_state(nnx.state(model))
    path = "/".join(keys)
    assert js.paths(model) == [path]
    assert replace_leaves(model, {path: 2 * ONE}).tables["z"][0, 0] == 2


def test_replacing_an_unknown_path():
    with pytest.raises(ValueError, match=r"no leaf 'kernal'.*'kernel'"):
        replace_leaves({"kernel": ONE}, {"kernal": ONE})
