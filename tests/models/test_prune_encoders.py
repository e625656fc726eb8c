"""`js.models.prune` for encoders, and the examples that it chooses."""

import re

import jax
import numpy as np
import pytest
from flax import traverse_util

import jaxsparse as js
from jaxsparse.models.architectures.settings import BlockSizes
from jaxsparse.models.calibration_examples import choose_examples
from jaxsparse.models.encoder_workload import EncoderWorkload
from jaxsparse.models.model import with_config
from tests.models.helpers import ENCODERS, WORDS


def texts(count, lengths=(6,), seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.choice(lengths))) for _ in range(count)]


@pytest.fixture(scope="module")
def classifier():
    return js.models.load(ENCODERS / "classifier")


def test_examples_are_drawn_from_the_whole_file_and_none_is_on_both_sides(classifier):
    model, _ = classifier
    given = texts(100)
    chosen = choose_examples(model, js.models.ExampleOptions(given * 3, examples=20))
    calibration = {example.text for example in chosen.calibration}
    training = [example.text for example in chosen.training]
    held_out = [example.text for example in chosen.held_out]
    assert (len(calibration), len(training), len(held_out)) == (20, 80, 20)
    assert sorted(training + held_out) == sorted(given)
    assert calibration & set(given[:50])
    assert calibration & set(given[50:])
    other = choose_examples(model, js.models.ExampleOptions(given, examples=20, seed=1))
    assert other.calibration != chosen.calibration


def test_what_is_measured_on_is_not_calibrated_on(classifier):
    given = texts(30)
    chosen = choose_examples(classifier[0], js.models.ExampleOptions(given, eval_text=given[:10]))
    assert sorted(example.text for example in chosen.calibration) == sorted(given[10:])
    assert len(chosen.held_out) == 10


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (None, {}, "cannot write its own text"),
        (np.zeros((4, 8), int), {}, "ndarray that holds no examples"),
        (texts(3), {}, "16 tokens in 2 distinct examples.* at least 32 tokens, or about 4 such"),
        (js.models.ExampleOptions(texts(50), examples=2), {}, "about 4 such.* a larger --examples"),
        (js.models.ExampleOptions(texts(9), eval_examples=200), {}, "9 distinct.*--eval-examples"),
        (texts(10), {"uniform": True, "flops": 0.1, "layers": 2}, r"Give a larger share\.$"),
        (js.models.ExampleOptions(texts(10), examples=9), {}, "has 8 examples to calibrate on"),
        (texts(10), {"uniform": True, "flops": 0.2}, "with every head.* fewer blocks"),
        (texts(10), {"layers": 2, "flops": 0.9}, "With 2 blocks, at most"),
        (texts(10), {"layers": 2, "exclude": "ffn"}, "renumbers"),
    ],
)
def test_mistakes_are_refused(classifier, data, options, message):
    with pytest.raises(ValueError, match=message):
        js.models.prune(*classifier, data, **({"flops": 0.5} | options))


@pytest.mark.parametrize("sizes", [[(4, 4, 32), (4, 4, 8), (4, 4, 32)], [(2, 2, 32)] * 3])
def test_uniform_is_refused_where_it_comes_too_late(classifier, sizes):
    model = with_config(classifier[0], blocks=tuple(BlockSizes(*each) for each in sizes))
    leaves = {path: np.zeros(shape) for path, shape in model.param_shapes.items()}
    params = traverse_util.unflatten_dict(leaves, sep="/")
    with pytest.raises(ValueError, match="start from the dense model"):
        js.models.prune(model, params, texts(10), flops=0.8, uniform=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["classifier", "tagger", "xlm-roberta"])
def test_the_floor_of_the_flops_is_that_of_prune_channels(name):
    model, params = js.models.load(ENCODERS / name, host=True)
    workload = EncoderWorkload(model, texts(10))
    with pytest.raises(ValueError, match="cannot be met") as long:
        js.prune_channels(
            workload.budgeted(model),
            params,
            [workload.typical],
            js.Budget(flops=1e-4),
            exclude=model.head,
        )
    floor = re.search(r"(\S+%) of the FLOPs remain", str(long.value))[1]
    with pytest.raises(ValueError, match=rf"out of reach.*, {floor} remain. Give a larger share.$"):
        js.models.prune(model, params, texts(10), flops=1e-4)


def test_flops_are_counted_at_the_length_that_a_token_has_on_average(classifier):
    data = js.models.ExampleOptions(texts(8, [2]) + texts(8, [10]), eval_text=["w1"])
    workload = EncoderWorkload(classifier[0], data)
    assert workload.typical["input_ids"].shape == (1, (4 * 4 + 12 * 12) // (4 + 12))


@pytest.mark.slow
def test_padding_changes_nothing(monkeypatch):
    model, dense = js.models.load(ENCODERS / "embedder")
    data = texts(60, lengths=(2, 9))
    results = []
    for lengths in (1, 2):  # With two, no example is padded.
        monkeypatch.setattr("jaxsparse.models.encoder_workload._CALIBRATION_LENGTHS", lengths)
        results.append(js.models.prune(model, dense, data, pattern=js.NM(2, 4), solver=js.Wanda()))
    padded, unpadded = (jax.device_get(result.masks) for result in results)
    assert len(padded) == 18
    np.testing.assert_equal(padded, unpadded)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tagger", "cross-encoder", "xlm-roberta"])
def test_each_kind_of_head_is_pruned_and_distilled_toward_the_dense_model(name):
    model, dense = js.models.load(ENCODERS / name)
    pairs = texts(150, seed=1) if name == "cross-encoder" else [None] * 150
    data = list(map(js.models.Example, texts(150), pairs))
    result = js.models.prune(model, dense, data, flops=0.6, distill=8)
    assert 0.5 < result.stages["pruned"].flops / result.stages["dense"].flops <= 0.6

    held_out = result.text.held_out
    batch = model.tokenize([each.text for each in held_out], [each.pair for each in held_out])
    expected = model.outputs(dense, batch)
    found = result.model.outputs(result.params, batch)
    assert np.mean((found - expected) ** 2) < 0.5 * np.var(expected, axis=0).mean()


@pytest.mark.slow
def test_a_pattern_passes_over_a_branch_that_is_gone(classifier):
    model, params = classifier
    sizes = [BlockSizes(heads=4, key_heads=4, mlp_width=width) for width in (32, 0, 32)]
    model = with_config(model, blocks=tuple(sizes))
    leaves = {}
    for path, leaf in traverse_util.flatten_dict(params, sep="/").items():
        leaves[path] = leaf[tuple(map(slice, model.param_shapes[path]))]
    params = traverse_util.unflatten_dict(leaves, sep="/")
    result = js.models.prune(model, params, texts(40), pattern=js.NM(2, 4), solver=js.Wanda())
    assert len(result.masks) == 3 * 6 - 2
