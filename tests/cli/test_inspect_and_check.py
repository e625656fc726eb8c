import json
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.masks.detection import detect
from jaxsparse.masks.packing import pack
from jaxsparse.masks.plot import plot_sparsity
from tests.cli.helpers import (
    GPT2,
    LLAMA_WEIGHTS,
    at_2_4,
    keep_largest,
    read_tensors,
    tensors_of,
    write_folder,
)
from tests.storage.helpers import random_mask


def test_check_lists_just_the_offenders(run, llama):
    tensors = at_2_4(llama, LLAMA_WEIGHTS[:1]) | {
        name: at_2_4(llama, [name], axis=0)[name] for name in LLAMA_WEIGHTS[1:2]
    }
    write_folder(Path("in"), {name: np.ascontiguousarray(t) for name, t in tensors.items()})
    lines = run("check in --pattern 2:4", status=1).out.splitlines()
    assert sorted(line for line in lines if ": not " in line) == [
        f"{LLAMA_WEIGHTS[1]}: not 2:4 (50.0% zeros)",
        f"{LLAMA_WEIGHTS[2]}: not 2:4 (0.0% zeros)",
    ]
    assert lines[-1] == "FAILED: 1 of 3 tensors at 2:4."
    assert "OK: 1 of 1" in run("check in --pattern 2:4 --where q_proj").out
    run("check in --pattern 50% --exclude layers.10")
    run("check in --pattern 60% --exclude layers.10", status=1)


def test_json(run, llama):
    run("prune llama --pattern 2:4 -o out --compress")
    report = json.loads(run("inspect out --json").out)
    found = {tensor.pop("name"): tensor for tensor in report["tensors"]}
    assert found[LLAMA_WEIGHTS[1]] == {
        "shape": [12, 8],
        "dtype": "bfloat16",
        "role": "weight",
        "layout": ["out", "in"],
        "assumed": False,
        "zeros": 48,
        "sparsity": 0.5,
        "pattern": "2:4",
    }
    assert (found["lm_head.weight"]["role"], found["lm_head.weight"]["pattern"]) == (
        "head",
        "dense",
    )
    assert report["weights"] == {"tensors": 3, "size": 256, "zeros": 128, "sparsity": 0.5}
    assert (report["compressed"], len(report["files"]), report["total"]["size"]) == (True, 2, 584)


def test_the_table(run):
    tensors = at_2_4(tensors_of(GPT2), ["h.0.attn.c_attn.weight"], axis=0)
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    write_folder(Path("in"), tensors | {"[red]\x1b[2J.w" + "x" * 200: -np.zeros((2, 2), "f2")})
    rows = [" ".join(line.split()) for line in run("inspect in").out.splitlines()]
    assert "h.0.attn.c_attn.weight 8×24 float32 in×out (assumed) 50.0% 2:4 along axis 0" in rows
    assert "h.0.attn.bias 1×1×8×8 float32 0.0% not a weight" in rows
    assert rows[1].startswith("[red]\\x1b[2J.w" + "x" * 200)
    assert "100.0% all zeros" in rows[1]
    assert rows[-1] == "In all: 508 values in 6 tensors, 19.7% zeros"


def n_of_m(n, m, axis, shape=(64, 48)):
    return keep_largest(np.random.default_rng(0).normal(size=shape), n, m, axis) != 0


def transposable():
    rng, tile = (
        np.random.default_rng(0),
        np.eye(4, dtype=bool) | np.roll(np.eye(4, dtype=bool), 1, 1),
    )
    return np.block(
        [[rng.permutation(rng.permutation(tile).T) for _ in range(8)] for _ in range(8)]
    )


MASKS = {
    "dense": np.arange(6400).reshape(80, 80) != 7,
    "all zeros": np.zeros((8, 8), bool),
    "2:4": n_of_m(2, 4, 0),
    "2:4 ragged": n_of_m(2, 4, 0, (67, 48)),
    "2:4 thinned": n_of_m(2, 4, 0) & random_mask((64, 48), density=0.8),
    "1:2": n_of_m(1, 2, 0),
    "2:8": n_of_m(2, 8, 0),
    "4:8": n_of_m(4, 8, 0),
    "16:32": n_of_m(16, 32, 0),
    "2:4 along outputs": n_of_m(2, 4, 1),
    "2:4 transposable": transposable(),
    "unstructured": random_mask((64, 48)),
    "unstructured at 90%": random_mask((64, 48), density=0.1),
    "unstructured at 99%": random_mask((256, 256), density=0.01),
    "4×8 blocks": np.kron(random_mask((16, 12)), np.ones((4, 8), bool))[:, :-3],
    "1×4 blocks": np.kron(random_mask((64, 12)), np.ones((1, 4), bool)),
    "channels (outputs)": np.ones((64, 1), bool) & random_mask((1, 48)),
    "channels (inputs, outputs)": random_mask((64, 1)) & random_mask((1, 48), 1),
}


@pytest.mark.parametrize("case", MASKS)
def test_detection(case):
    expected = case.removesuffix(" ragged").removesuffix(" thinned").partition(" at ")[0]
    assert detect(MASKS[case], js.Layout()) == expected
    conv = np.stack([MASKS[case].T] * 2, axis=-1)
    assert detect(conv, js.Layout(inputs=1, outputs=0)) == expected


def test_n_of_m_is_found_along_an_axis_that_the_guess_took_for_a_stack():
    keep = n_of_m(2, 4, 1, (3, 16, 6, 10))
    assert detect(keep, js.Layout(), sure=False) == "2:4 along axis 1"


def test_stacked_attention_is_refused_with_a_layout_that_works(run, refused):
    shapes = {f"attn.{name}.kernel": (3, 8, 2, 4) for name in ("key", "query")}
    tensors = tensors_of(shapes)
    write_folder(Path("in"), tensors)
    message = refused("prune in --pattern 2:4 -o out")
    assert "--layout 'attn.key.kernel=stack,in,out,out'" in message
    assert "The same goes for attn.query.kernel" in message
    run("prune in --pattern 2:4 -o out --layout kernel=stack,in,out,out")
    for name, pruned in read_tensors(Path("out")).items():
        np.testing.assert_array_equal(pruned, keep_largest(tensors[name], 2, 4, 1))


class TestPlots:
    def test_from_the_command_line(self, run, refused, llama):
        run("inspect llama --plot figures/p.png --json")
        assert matplotlib.image.imread("figures/p.png").std() > 0
        assert "--force" in refused("inspect llama --plot figures/p.png")

    def test_bars_and_pictures_show_the_masks(self):
        masks = {"a/kernel": n_of_m(1, 4, 0), "b$/weight": n_of_m(2, 4, 1, (40, 200))}
        figure = plot_sparsity(masks | {"a/kernel": pack(masks["a/kernel"])})
        bars, _, corner_a, whole_b, corner_b = figure.axes
        assert [bar.get_width() for bar in bars.patches] == [0.75, 0.5]
        assert np.array_equal(corner_a.images[0].get_array(), masks["a/kernel"].T[:32, :32])
        assert np.array_equal(corner_b.images[0].get_array(), masks["b$/weight"][:32, :32])
        assert np.array_equal(whole_b.images[0].get_array(), np.full((40, 50), 0.5))

    def test_params(self, tmp_path):
        params = {"a": {"kernel": np.eye(4), "bias": np.zeros(4)}, "causal": np.tri(4) > 0}
        (bars,) = plot_sparsity(params, tmp_path / "p.svg", pictures=0).axes
        assert [label.get_text() for label in bars.get_yticklabels()] == ["a/kernel"]
        assert "<svg" in (tmp_path / "p.svg").read_text(encoding="utf-8")
        with pytest.raises(ValueError, match="nothing to plot"):
            plot_sparsity({"bias": np.ones(3)})

    def test_without_matplotlib(self, refused, llama, monkeypatch):
        monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
        assert "jaxsparse[plot]" in refused("inspect llama --plot p.png")
