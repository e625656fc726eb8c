import fnmatch
import re
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxsparse as js


@pytest.mark.parametrize(
    ("selector", "path", "expected"),
    [
        ("mlp", "layers/3/mlp/up/kernel", True),
        ("mlp", "layers/3/mlp_norm/scale", False),
        ("Dense_1", "Dense_10/kernel", False),
        ("dense_1", "Dense_1/kernel", False),
        ("mlp/kernel", "mlp/up/kernel", False),
        ("mlp/*/kernel", "mlp/up/kernel", True),
        ("layers/*/kernel", "layers/3/up/kernel", False),
        ("layers/**/kernel", "layers/3/up/kernel", True),
        ("layers/**/kernel", "layers/kernel", True),
        ("other/**/kernel", "layers/kernel", False),
        ("**", "kernel", True),
        ("Dense_?", "Dense_10/kernel", False),
        ("Dense_[0-2]", "params/Dense_2/kernel", True),
        ("Dense_[!0-2]", "params/Dense_2/kernel", False),
        ("/Dense_0", "Dense_0/kernel", True),
        ("/Dense_0", "Block_0/Dense_0/kernel", False),
        ("mlp/c_fc", "h.0.mlp.c_fc.weight", True),
        ("mlp.c_fc", "h/0/mlp/c_fc/kernel", True),
        (re.compile(r"Dense_\d$"), "Dense_1/kernel", False),
        (re.compile(r"_\d/k"), "Dense_1/kernel", True),
        (lambda path, leaf: leaf.ndim == 2, "anything", True),
        (["a", re.compile("b")], "abc", True),
        ([], "a", False),
        (js.exact(["Dense_0/kernel"]), "Dense_0/kernel", True),
        (js.exact("Dense_0/kernel"), "Block_0/Dense_0/kernel", False),
        (js.match("mlp") & "kernel", "mlp/bias", False),
        ("head" | js.match("mlp"), "head/bias", True),
        ("mlp" & ~js.match("bias"), "mlp/kernel", True),
    ],
)
def test_matching(selector, path, expected):
    assert js.match(selector)(path, np.ones((2, 2))) is expected
    assert js.match(["elsewhere", selector])(path, np.ones((2, 2))) is expected


@pytest.mark.parametrize("name", ["layers/{}/up", "/layers.{}.*.kernel", "**/{}/u?/kernel"])
def test_a_list_of_names_is_not_compared_with_every_leaf(name, monkeypatch):
    params = {f"layers/{index}/up/kernel": np.ones((2, 2)) for index in range(200)}
    compared = mock.Mock(wraps=fnmatch.fnmatchcase)
    monkeypatch.setattr(fnmatch, "fnmatchcase", compared)
    rule = js.Rule(js.Unstructured(0.5), where=[name.format(index) for index in range(0, 200, 2)])
    assert list(js.make_masks(params, rule)) == sorted(list(params)[::2])
    assert 100 <= compared.call_count <= 20 * len(params)


def test_matches_are_printable_values():
    def build():
        return (js.match(["a", "b"]) & ~js.exact(["a/c"])) | "d"

    assert len({build(), build()}) == 1
    assert repr(build()) == "[(['a', 'b'] & ~exact(['a/c'])), 'd']"


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: js.match(3), TypeError, "3 is not a selector"),
        (lambda: js.match(nnx.Param), TypeError, "is not a selector"),
        (lambda: js.match(""), ValueError, "names nothing"),
        (lambda: js.exact([("a", "b")]), TypeError, "paths as strings"),
        (lambda: js.match("a") or js.match("b"), TypeError, "would drop one"),
    ],
)
def test_refusals(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(1.0, weight_decay=1.0, mask=js.select("kernel")),
        optax.masked(optax.add_decayed_weights(-1.0), js.select("kernel")),
        optax.partition(
            {True: optax.add_decayed_weights(-1.0), False: optax.set_to_zero()}, js.select("kernel")
        ),
    ],
)
def test_select_serves_optax_under_nnx(tx):
    model = nnx.Linear(2, 2, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, optax.tree.zeros_like(nnx.state(model)))
    assert not jnp.any(model.kernel[...])
    assert model.bias[...].tolist() == [1, 1]
