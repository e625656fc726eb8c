import threading

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxsparse as js
from tests.masks.trees import kept, model, weights

NM = js.NM(2, 4)
KERNELS = ["Dense_0/kernel", "Dense_1/kernel"]


def pruned_paths(**options):
    return list(js.make_masks(model(), NM, **options))


def test_adding_and_excluding_return_new_registries_in_which_later_entries_win():
    base = js.Registry()
    excluded = base.add("mixer").exclude("Dense_*")
    assert pruned_paths(registry=base) == KERNELS
    assert pruned_paths(registry=excluded) == ["mixer/a"]
    assert pruned_paths(registry=excluded.add("Dense_1")) == ["Dense_1/kernel", "mixer/a"]
    assert len({excluded, js.Registry().add("mixer").exclude("Dense_*")}) == 1


def test_a_registered_layout_is_used():
    registry = js.Registry().add("mixer", layout=js.Layout(inputs=1, outputs=0))
    mask = js.make_masks(model(), NM, registry=registry)["mixer/a"]
    assert np.asarray(mask).sum(1).tolist() == [2] * 8


def test_a_non_weight_is_added_only_by_its_own_name():
    assert (
        pruned_paths(registry=js.Registry().add(["LayerNorm_0", "Embed_0", "Dense_0"])) == KERNELS
    )
    assert pruned_paths(registry=js.Registry().add("scale")) == [*KERNELS, "LayerNorm_0/scale"]


def test_where_does_not_lift_an_exclusion():
    registry = js.Registry().exclude("Dense_1")
    assert list(js.make_masks(model(), js.Rule(NM, "kernel"), registry=registry)) == KERNELS[:1]


def first_row_doubled(weight, pattern, context):
    return 2 * weight, jnp.zeros(weight.shape, bool).at[0].set(True)


def test_a_pruning_function_replaces_the_pattern_and_only_prune_uses_its_weight():
    seen = []

    def spy(*args):
        seen.append(args)
        return first_row_doubled(*args)

    params, registry = model(), js.Registry().add("mixer", prune_fn=spy)
    prior = {"mixer/a": np.arange(32).reshape(8, 4) != 0}
    pruned, masks = js.prune(params, NM, registry=registry, prior=prior)
    ((weight, pattern, context),) = seen
    assert (weight is params["mixer/a"], pattern) == (True, NM)
    assert (context.path, context.layout) == ("mixer/a", js.Layout())
    assert_array_equal(context.scores, np.abs(weight))
    assert_array_equal(context.prior, prior["mixer/a"])
    assert_array_equal(pruned["mixer/a"][0], [0, *2 * weight[0, 1:]])
    expected = dict.fromkeys(KERNELS, 16) | {"mixer/a": 3}
    assert (
        kept(masks) == kept(js.make_masks(params, NM, registry=registry, prior=prior)) == expected
    )


def test_leaves_with_a_pruning_function_are_outside_a_global_budget():
    registry = js.Registry().add("mixer", prune_fn=first_row_doubled)
    rule = js.Rule(js.Unstructured(0.5), spread="global")
    counts = kept(js.make_masks(model(), rule, registry=registry))
    assert (counts.pop("mixer/a"), sum(counts.values())) == (4, 32)


@pytest.mark.parametrize(
    ("prune_fn", "message"),
    [
        (lambda w, *_: w, "Return the pair"),
        (lambda w, *_: (w.T, w > 0), r"weight of shape \(4, 8\)"),
        (lambda w, *_: (w, w[0] > 0), r"is bool\[4\], but it must be a mask"),
        (lambda w, *_: (w, w), r"is float32\[8, 4\]"),
    ],
)
def test_a_pruning_function_that_returns_something_else(prune_fn, message):
    with pytest.raises((TypeError, ValueError), match=f"'mixer/a'.*{message}"):
        pruned_paths(registry=js.Registry().add("mixer", prune_fn=prune_fn))


def test_resetting_exclusions_keeps_additions():
    with js.registry_scope():
        js.register("mixer")
        js.register_exclusion("Dense_0")
        assert pruned_paths() == ["Dense_1/kernel", "mixer/a"]
        js.reset_exclusions()
        assert pruned_paths() == [*KERNELS, "mixer/a"]
    assert pruned_paths() == KERNELS


def test_scopes_nest_and_are_restored_after_an_exception():
    def fail():
        with js.registry_scope():
            js.register_exclusion("Dense_0")
            raise KeyError

    with js.registry_scope():
        js.register("mixer")
        outer = js.default_registry()
        with pytest.raises(KeyError):
            fail()
        assert js.default_registry() is outer


def in_thread(fn):
    results = []
    thread = threading.Thread(target=lambda: results.append(fn()))
    thread.start()
    thread.join()
    return results[0]


def test_a_scope_belongs_to_its_thread_and_the_default_to_all():
    with js.registry_scope():
        js.register_exclusion("Dense_0")
        assert in_thread(pruned_paths) == KERNELS
    try:
        in_thread(lambda: js.register_exclusion("Dense_0"))
        assert pruned_paths() == ["Dense_1/kernel"]
    finally:
        js.reset_exclusions()


@pytest.mark.parametrize(
    ("path", "shape"),
    [
        ("experts/kernel", (2, 8, 4)),
        ("DenseGeneral_0/kernel", (2, 8, 4)),
        ("Einsum_3/kernel", (2, 8, 4, 4)),
        ("h.0.attn.c_attn.weight", (8, 4)),
        ("h.0.mlp.c_proj.weight", (8, 4)),
    ],
)
@pytest.mark.filterwarnings("ignore:The result depends on a guess")
def test_axes_that_names_cannot_settle(path, shape):
    params = weights({path: shape})
    for pattern in (NM, js.Channel(0.5), js.Block(0.5, (2, 2)), js.Unstructured(0.5, True)):
        with pytest.raises(ValueError, match=f"{path}.*trace_registry.*layout="):
            js.make_masks(params, pattern)
    mask = js.make_masks(params, js.Rule(NM, layout=js.Layout()))[path]
    assert (np.moveaxis(mask, -2, -1).reshape(-1, 4).sum(1) == 2).all()
    params[path][0] *= 100
    mask = np.asarray(js.make_masks(params, js.Unstructured(0.5))[path])
    assert mask[0].mean() == (0.5 if len(shape) > 2 else 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: js.Registry().add("a", layout=(0, 1)), "js.Layout"),
        (lambda: js.Registry().add("a", prune_fn=3), "cannot be called"),
        (lambda: js.Registry().add("a", role="bias"), "role='bias'"),
        (lambda: pruned_paths(registry={}), "default_registry"),
        (
            lambda: pruned_paths(registry=js.Registry().add("mixer", js.Layout(2))),
            "'mixer/a'.*rank 2",
        ),
    ],
)
def test_refusals(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
