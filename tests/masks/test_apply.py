import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict
from numpy.testing import assert_array_equal

import jaxsparse as js
from jaxsparse.masks.packing import pack, unpack
from tests.masks.trees import kept, model


@pytest.mark.parametrize(
    ("library", "apply"),
    [(np, js.apply_masks), (jnp, js.apply_masks), (jnp, jax.jit(js.apply_masks))],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn])
def test_pruned_entries_have_every_bit_clear_and_the_dtype_stays(library, apply, dtype):
    weight = library.asarray(np.array([-1, np.nan, -3, 4], dtype))
    pruned = apply({"w": weight}, {"w": np.array([False, False, True, True])})["w"]
    assert type(pruned) is type(weight)
    assert np.asarray(pruned).tobytes() == np.array([0, 0, -3, 4], dtype).tobytes()


def test_a_merged_lora_is_flagged_and_mended():
    masks = js.masks_from_zeros({"kernel": np.float32([[1], [0]])})
    merged = {"kernel": np.float32([[2], [1]])}
    assert js.check(merged, js.Unstructured(0.5)).paths == ["kernel"]
    assert js.apply_masks(merged, masks)["kernel"].tolist() == [[2], [0]]


def test_masks_from_zeros_passes_over_dense_and_all_zero_leaves():
    params, masks = js.prune(model(), js.Rule(js.NM(2, 4), where=["Dense_0", "Embed_0"]))
    params["mixer/a"] *= 0
    assert list(js.masks_from_zeros(params)) == ["Dense_0/kernel"]
    found = js.masks_from_zeros(params, where="**")
    assert kept(found) == {"Dense_0/kernel": 16, "Embed_0/embedding": 16}
    assert_array_equal(found["Embed_0/embedding"], masks["Embed_0/embedding"])
    with pytest.warns(js.PruningWarning, match="no masks"):
        assert js.masks_from_zeros(model()) == {}


def test_rebase_moves_whole_segments():
    masks = {"params/a/kernel": np.ones(1, bool)}
    assert list(js.rebase(masks, strip="params/", add="model/x")) == ["model/x/a/kernel"]
    with pytest.raises(ValueError, match="Cannot strip 'par' from the mask 'params/a/kernel'"):
        js.rebase(masks, strip="par")


def test_mask_tree_mirrors_the_params():
    params = FrozenDict({"a": {"kernel": np.ones((1, 2)), "bias": np.ones(2)}})
    tree = js.mask_tree({"a/kernel": np.array([[True, False]])}, params)
    assert jax.tree.structure(tree) == jax.tree.structure(params)
    assert [leaf.tolist() for leaf in jax.tree.leaves(tree)] == [[1, 1], [[1, 0]]]


@pytest.mark.parametrize("library", [np, jnp])
@pytest.mark.parametrize("axis", [0, -1])
def test_packing_is_numpys_and_loses_nothing(library, axis):
    mask = np.random.default_rng(0).random((16, 11)) < 0.5
    packed = pack(library.asarray(mask), axis)
    assert_array_equal(packed.bits, np.packbits(mask, axis, bitorder="little"))
    assert_array_equal(unpack(packed), mask)
    assert_array_equal(js.apply_masks({"w": np.ones(mask.shape)}, {"w": packed})["w"], mask)
    assert js.density({"w": packed}) == mask.mean()


KEEP = np.ones((2, 3), bool)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"a/kernel": KEEP}, r"'a/kernel' has no leaf.*rebase\(masks, add='params'\)"),
        ({"x/params/a/kernel": KEEP}, r"rebase\(masks, strip='x'\)"),
        ({"params/b/kernel": KEEP}, "nearest are 'params/a/kernel'"),
        ({"params/a/kernel": KEEP[:1]}, r"shape \(1, 3\).*shape \(2, 3\).*broadcast"),
        ({"params/a/kernel": KEEP.T}, "transposed"),
        ({"params/a/kernel": KEEP * 1.0}, "float64.*mask != 0"),
        ({"params": {"a": {"kernel": KEEP}}}, "is a dict.*flat dict"),
        ([KEEP], "Got a list"),
    ],
)
@pytest.mark.parametrize("use", [js.apply_masks, js.summary, lambda p, m: js.mask_tree(m, p)])
def test_masks_that_do_not_fit_are_refused(masks, message, use):
    with pytest.raises((TypeError, ValueError), match=message):
        use({"params": {"a": {"kernel": np.ones((2, 3))}}}, masks)
