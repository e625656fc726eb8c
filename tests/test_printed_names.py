"""The names of weights, layers and inputs stay text in reports and warnings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js
from tests.oneshot.helper import normal

NAME, ESCAPED = "\x1b[2J\r", r"\x1b[2J\r"
PARAMS = {NAME: {"kernel": normal(4, 4)}, "plain": {"kernel": normal(4, 4, seed=1)}}
HALF, X = js.Unstructured(0.5), normal(2, 8, 4)


def assert_escaped(text):
    assert ESCAPED in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_the_table_of_one_shot_and_its_warning_of_unaligned_inputs():
    def fn(params, batch):
        return sum((batch[name] @ params[name]["kernel"]).sum() for name in params)

    options = {"solver": js.Wanda(), "valid": lambda _: np.arange(16).reshape(2, 8) > 2}
    with pytest.warns(js.PruningWarning, match="does not align") as caught:
        result = js.one_shot(fn, PARAMS, [{NAME: X, "plain": X}], HALF, **options)
    assert_escaped(str(caught[0].message))
    assert_escaped(str(result))
    assert len({len(line) for line in str(result).split("\n")[1:]}) == 1


def test_the_layer_in_which_a_weight_stays_dense():
    def fn(params, x):
        with jax.named_scope(NAME):
            return x @ jnp.exp(params["kernel"])

    params = PARAMS["plain"]
    with pytest.warns(js.RewriteWarning, match="No weight was made sparse"):
        fast_fn, _ = js.accelerate(fn, params, js.make_masks(params, HALF), X, only_if_faster=False)
    assert_escaped(str(fast_fn.report))
