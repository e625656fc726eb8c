"""`density`, `check` and `summary`."""

import xml.dom.minidom

import jax
import numpy as np
import pytest

import jaxsparse as js
from tests.masks.trees import model, weights

NM = js.NM(2, 4)


def test_density_counts_every_array_and_nothing_else():
    tree = {
        "a": np.float32([1, 0, -0.0, np.nan]),
        "b": jax.numpy.zeros(4),
        "key": jax.random.key(0),
    }
    assert js.density(tree | {"name": "mlp"}) == 0.25
    assert jax.jit(js.density)(tree) == 0.25
    with pytest.raises(ValueError, match="no numbers"):
        js.density({})


@pytest.mark.parametrize(
    ("spec", "failed"),
    [
        (NM, ["Dense_1/kernel"]),
        (js.Rule(js.Unstructured(0.5), spread="erk"), ["Dense_1/kernel"]),
        (js.Rule(js.Unstructured(0.5), spread="global"), ["Dense_0/kernel", "Dense_1/kernel"]),
    ],
)
def test_check_lists_the_weights_that_fail(spec, failed):
    params = model()
    params["Dense_1/kernel"] /= 3
    pruned, masks = js.prune(params, spec)
    assert js.check(pruned, spec)
    pruned["Dense_1/kernel"][tuple(np.argwhere(~masks["Dense_1/kernel"])[0])] = 1
    result = js.check(pruned, spec)
    assert not result
    assert list(result) == result.paths == failed
    assert "Dense_1/kernel: " in str(result)


def test_check_says_what_it_could_not_check():
    params = weights({"a/kernel": (3, 4)}) | {"b/kernel": np.zeros((4, 4), np.float32)}
    result = js.check(params, NM)
    assert result
    assert "'a/kernel' (only 3 inputs" in str(result)


@pytest.mark.filterwarnings("ignore::jaxsparse.PruningWarning")
def test_the_summary_gives_every_reason():
    params = model() | weights({"Conv_0/kernel": (2, 2, 3, 4), "moe/kernel": (2, 4, 4)})
    spec = [js.Rule(js.Unstructured(0.25), "moe"), js.Rule(NM, exclude="Dense_1")]
    doubt = "it could be a convolution, a stack or attention"
    assert str(js.summary(*js.prune(params, spec), spec=spec)).splitlines() == [
        "path               shape    layout                  sparsity  note",
        "-" * (62 + len(doubt)),
        "Conv_0/kernel      2×2×3×4  window×window×in×out        0.0%  "
        + "only 3 inputs, fewer than m=4",
        "Dense_0/kernel     8×4      in×out                     50.0%",
        "Dense_1/kernel     8×4      in×out                      0.0%  excluded by the rule",
        "Embed_0/embedding  8×4      in×out                      0.0%  embedding: only on request",
        "LayerNorm_0/scale  8×4                                  0.0%  not a weight",
        "mixer/a            8×4      in×out                      0.0%  "
        + "unknown name: only on request",
        "moe/kernel         2×4×4    stack×in×out (assumed)     25.0%  " + doubt,
        "-" * (62 + len(doubt)),
        "Masked: 64 values in 2 arrays, 37.5% sparse",
        "Vectors and scalars, left dense: 4 values in 1 array",
        "In all: 244 values in 8 arrays, 9.8% sparse",
    ]


def test_the_summary_flags_an_emptied_layer():
    pruned = js.prune(weights({"kernel": (8, 5)}), js.Unstructured(0.99))
    assert "100.0%  emptied" in str(js.summary(*pruned))
    mask = np.arange(8).reshape(2, 2, 2) < 4
    assert "emptied: 1 of" in str(
        js.summary({"Dense_0/kernel": mask * 1.0}, {"Dense_0/kernel": mask})
    )


def test_the_summary_flags_weights_that_masks_have_not_reached():
    params = model()
    assert "16 pruned weights are not zero" in str(js.summary(params, js.make_masks(params, NM)))


def test_the_summary_previews_a_spec_on_shapes_alone():
    (row,) = js.summary({"kernel": jax.ShapeDtypeStruct((8, 4), "float32")}, spec=NM).rows
    assert (row.sparsity, row.note) == (None, "selected for NM(n=2, m=4)")


def test_the_summary_is_an_escaped_table_in_a_notebook():
    page = js.summary({"<b>/kernel": np.float32([[0, 1]])})._repr_html_()
    assert page.count("<tr>") == 2
    assert "&lt;b&gt;/kernel" in page
    assert ">50.0%<" in page


@pytest.mark.parametrize("report", [js.density, lambda params: js.check(params, NM)])
def test_shapes_have_no_zeros_to_count(report):
    with pytest.raises(TypeError, match=r"'kernel' is a ShapeDtypeStruct.*js.summary"):
        report({"kernel": jax.ShapeDtypeStruct((8, 4), "float32")})


def test_the_summary_names_the_leaf_that_a_layout_does_not_fit():
    with pytest.raises(ValueError, match="layout of 'mixer/a'"):
        js.summary(model(), registry=js.Registry().add("mixer", js.Layout(2)))


def test_names_stay_text(tmp_path):
    name = "\x1b[2J\n\ud800<b>$\\frac$"
    params = weights({f"{name}/kernel": (4, 4), f"{name}DenseGeneral_0/kernel": (2, 4, 4)})
    table, spec = js.summary(params), js.Unstructured(0.5)
    for text in (str(table), table._repr_html_(), str(js.check(params, spec))):
        assert r"\x1b[2J\n\ud800" in text
        assert all(line.isprintable() for line in text.split("\n"))
    bars = js.plot_sparsity(params, tmp_path / "p.svg").axes[0]
    assert bars.get_yticklabels()[0].get_text() == r"\x1b[2J\n\ud800<b>$\frac$/kernel"
    assert xml.dom.minidom.parse(str(tmp_path / "p.svg")).documentElement.tagName == "svg"


def test_masks_in_the_place_of_the_plots_file_are_refused():
    params, masks = js.prune(weights({"kernel": (4, 4)}), js.NM(2, 4))
    with pytest.raises(TypeError, match="is the file to write, but it got a dict"):
        js.plot_sparsity(params, masks)
