"""Every feature once, against NumPy, within the rounding of an accelerator's default products.

`python -m pytest -m accelerator` runs these and the other tests that have the marker. A file with
the marker may import only JAX, Flax, optax and what they bring.
"""

import functools
import re
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse as js
from tests.programs import HALF, KEY, NINETY, NM, PROGRAMS, mlp, sparse_form_step
from tests.training.helper import make_methods, top

ROOT = Path(__file__).parents[1]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


X = normal(256, 16) @ (np.eye(16, dtype=np.float32) + normal(16, 16) / 2)
UP, DOWN = normal(16, 32), normal(32, 8)
PARAMS = {"up": {"kernel": UP}, "down": {"kernel": DOWN}}


def linear(params, x):
    return x @ params["w"]


def relative_error(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)


def assert_close(actual, expected):
    """Products may round their operands to TF32 on a GPU, and to bfloat16 on a TPU."""
    assert relative_error(actual, expected) < 0.02


def top_in_groups(scores, n, m):
    groups = np.float64(scores).reshape(-1, m, scores.shape[1])
    return (np.argsort(np.argsort(-groups, 1, kind="stable"), 1) < n).reshape(scores.shape)


@pytest.mark.parametrize("name", PROGRAMS)
def test_lowers_for_accelerators_without_the_host(name):
    fn, *args = PROGRAMS[name]((64, 2048))
    program = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert not re.findall(r"callback|lapack|stablehlo\.(?:infeed|outfeed|send|recv)", program)


@pytest.mark.parametrize(
    ("pattern", "method"),
    [(NINETY, js.GSE(end=99, key=KEY)), (js.Block(0.75, (16, 16), True), js.SET(end=99, key=KEY))],
    ids=["GSE", "SET with blocks"],
)
def test_a_step_in_sparse_form_lowers_without_the_cpus_kernels(pattern, method):
    fn, *args = sparse_form_step((64, 128), pattern, method)
    program = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert not re.findall(r"callback|jaxsparse_", program)


@pytest.mark.slow
def test_the_selection_needs_no_package_that_only_tests_use():
    absent = ["chex", "equinox", "haiku", "hypothesis", "matplotlib", "safetensors", "sklearn"]
    absent += ["huggingface_hub", "tokenizers", "xdist"]
    arguments = ["-m", "accelerator", "--collect-only", "-q", "--disable-plugin-autoload"]
    script = f"import sys, pytest; sys.modules |= dict.fromkeys({absent}); "
    script += f"sys.exit(pytest.main({arguments}))"
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@pytest.mark.slow
@pytest.mark.accelerator
@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_masks_of_large_weights_with_ties(jit):
    a, b = (normal(*shape).astype(jnp.bfloat16) for shape in [(512, 256), (64, 32)])
    params = jax.device_put({"a": {"kernel": a}, "b": {"kernel": b}})
    masks = jit(lambda p: js.make_masks(p, js.Rule(HALF, spread="global")))(params)
    expected = top(abs(np.concatenate([a, b], None)), (a.size + b.size) // 2)
    np.testing.assert_array_equal(np.concatenate(list(masks.values()), None), expected)

    pruned, masks = jit(lambda p: js.prune(p, [js.Rule(NM, "b"), HALF]))(params)
    np.testing.assert_array_equal(masks["a/kernel"], top(abs(a), a.size // 2))
    np.testing.assert_array_equal(masks["b/kernel"], top_in_groups(abs(b), 2, 4))
    assert js.density(pruned) == 0.5
    assert js.check(pruned, [js.Rule(NM, "b"), HALF])
    assert "50.0%" in str(js.summary(pruned, masks))


@pytest.mark.accelerator
def test_structured_patterns():
    scores = abs(UP)
    patterns = js.Channel(0.5, norm=1), js.Block(0.5, (4, 4)), js.TransposableNM(2, 4)
    channels, blocks, both_ways = jax.jit(lambda s: [p.mask(s) for p in patterns])(scores)
    np.testing.assert_array_equal(channels, np.tile(top(scores.sum(0), 16), (16, 1)))
    tiles = top(scores.reshape(4, 4, 8, 4).sum((1, 3)), 16)
    np.testing.assert_array_equal(blocks, np.kron(tiles, np.ones((4, 4), bool)))
    for axis in (1, 3):
        assert (np.reshape(both_ways, (4, 4, 8, 4)).sum(axis) == 2).all()


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.accelerator
@pytest.mark.parametrize("name", ["fixed", *make_methods()])
def test_training_keeps_exact_zeros_and_transfers_nothing(name):
    params, masks = js.prune({"up": {"kernel": UP}}, NM)
    method = {"fixed": masks, **make_methods(masks)}[name]
    tx = js.sparsify(optax.adamw(0.1), method, packed=name in ("fixed", "SET"))

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, x):
        value, grads = jax.value_and_grad(lambda p: (x @ p["up"]["kernel"]).var())(params)
        updates, new = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), new, value, js.mask_metrics(new, state)

    (params, x), losses = jax.device_put((params, X)), []
    state = tx.init(params)
    with jax.transfer_guard("disallow"):
        for _ in range(8):
            params, state, value, metrics = step(params, state, x)
            losses.append(value)
    np.testing.assert_array_equal(params["up"]["kernel"] != 0, js.get_masks(state)["up/kernel"])
    assert metrics["sparsity"] == 0.5
    assert losses[-1] < losses[0] / 2


@pytest.mark.accelerator
def test_a_table_trains_by_rows_and_transfers_nothing():
    mask, ids = UP > -0.5, np.array([3, 1, 3, -1])
    tx = js.embedding.adagrad(0.5, eps=1.0, masks={"table": mask})

    @jax.jit
    def step(params, state, ids):
        gradient = js.embedding.value_and_grad(lambda p, ids: p["table"][ids].sum(), "table")
        updates, state = tx.update(gradient(params, ids)[1], state, params)
        return js.embedding.apply_updates(params, updates)

    arguments = jax.device_put(({"table": UP}, tx.init({"table": UP}), ids))
    with jax.transfer_guard("disallow"):
        params = step(*arguments)
    counts = np.bincount(ids[:3], minlength=16)[:, None]
    np.testing.assert_allclose(
        params["table"], mask * (UP - 0.5 * counts / (counts + 1)), 1e-5, 1e-6
    )


@pytest.mark.slow
@pytest.mark.accelerator
@pytest.mark.parametrize(
    ("solver", "pattern"),
    [(js.Wanda(), NM), (js.SparseGPT(block_size=8), HALF), (js.SparseGPT(), NM), (js.ADMM(), NM)],
    ids=["Wanda", "SparseGPT 50%", "SparseGPT 2:4", "ADMM"],
)
def test_one_shot_beats_magnitude_and_reports_its_error(solver, pattern):
    x, weight = X * np.geomspace(1, 8, 16, dtype=np.float32), UP.astype(jnp.bfloat16)
    result = js.one_shot(linear, {"w": weight}, [x], pattern, solver=solver)
    new, old = np.float64(result.params["w"]), np.float64(weight)
    by_size = top_in_groups(abs(old), 2, 4) if pattern == NM else top(abs(old), old.size // 2)
    error = relative_error(x @ new, x @ old) ** 2
    assert np.count_nonzero(new) == new.size // 2
    assert error < relative_error(x @ (old * by_size), x @ old) ** 2
    assert result.layers["w"].error == pytest.approx(error, rel=0.02)


@pytest.mark.slow
@pytest.mark.accelerator
def test_subgraphs_shrinking_and_permuting():
    hidden = np.maximum(X @ UP, 0)
    assert_close(jax.jit(js.graph.subgraph(mlp, "hidden"))(PARAMS, X)["hidden"], hidden)

    masks = js.channel_masks(mlp, PARAMS, X, sparsity=0.5)
    small_fn, small = js.shrink(mlp, PARAMS, masks, X)
    assert small["up"]["kernel"].shape == (16, 16)
    assert_close(jax.jit(small_fn)(small, X), (hidden * np.asarray(masks["up/kernel"][0])) @ DOWN)

    permuted = js.permute_channels(mlp, PARAMS, X, pattern=NM)
    assert_close(jax.jit(mlp)(permuted, X), hidden @ DOWN)
    sizes = abs(DOWN), abs(np.asarray(permuted["down"]["kernel"]))
    before, after = (size[top_in_groups(size, 2, 4)].sum() for size in sizes)
    assert after > before


@pytest.mark.accelerator
def test_channels_are_pruned_to_a_budget_refitted_and_stored(tmp_path):
    result = js.prune_channels(mlp, PARAMS, [X], js.Budget(flops=0.5), progress=False)
    js.save_shrunk(tmp_path / "small.safetensors", result.fn, result.params)
    like = jax.eval_shape(lambda: PARAMS)
    small_fn, small = js.load_shrunk(tmp_path / "small.safetensors", mlp, like, X)
    assert js.cost(small_fn, small, X).flops == len(X) * (UP.size + DOWN.size)

    hidden = np.maximum(X @ UP, 0)
    kept, dense = hidden[:, small_fn.kept["up/kernel"][1]], hidden @ DOWN
    least = relative_error(kept @ np.linalg.lstsq(kept, dense)[0], dense)
    assert relative_error(jax.jit(small_fn)(small, X), dense) == pytest.approx(least, rel=0.05)


@pytest.mark.accelerator
def test_folding_batch_norm():
    model = nn.Sequential([nn.Dense(32, use_bias=False), nn.BatchNorm(use_running_average=True)])
    mean, var, scale, bias = abs(normal(4, 32)) + 0.5
    variables = {
        "params": {"layers_0": {"kernel": UP}, "layers_1": {"scale": scale, "bias": bias}},
        "batch_stats": {"layers_1": {"mean": mean, "var": var}},
    }
    fn, folded = js.fold_batch_norm(model.apply, variables, X)
    assert len(jax.tree.leaves(folded)) == 2
    assert_close(jax.jit(fn)(folded, X), (X @ UP - mean) / np.sqrt(var + 1e-5) * scale + bias)


@pytest.mark.accelerator
def test_a_checkpoint_goes_from_the_device_and_back(tmp_path):
    params, masks = jax.device_put(({"w": UP * (UP > 0)}, {"w": UP > 0}))
    js.save(tmp_path / "model.safetensors", params, masks)
    loaded, loaded_masks = js.load(tmp_path / "model.safetensors", like=params)
    assert loaded["w"].devices() == params["w"].devices()
    np.testing.assert_array_equal(loaded["w"], np.maximum(UP, 0))
    np.testing.assert_array_equal(loaded_masks["w"], UP > 0)


@pytest.mark.mostly_slow(keep_every=4)
@pytest.mark.accelerator
@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize(("kind", "dtype"), [("2:4", "bfloat16"), (0.5, "int8"), (0.05, "float32")])
def test_sparse_products(kind, dtype, rows):
    weight, x = normal(256, 96), normal(rows, 256)
    kept = top_in_groups(abs(weight), 2, 4) if kind == "2:4" else top(weight, int(kind * 256 * 96))
    multiply = jax.jit(functools.partial(js.sparse_matmul, implementation="xla"))
    assert_close(multiply(x, js.to_sparse(weight, kept, dtype=dtype)), x @ (weight * kept))


@pytest.mark.accelerator
@pytest.mark.parametrize("loaded", [False, True], ids=["accelerate", "load_sparse"])
def test_an_accelerated_model(loaded, tmp_path):
    masks = {"up/kernel": UP > 0, "down/kernel": top_in_groups(DOWN, 2, 4)}
    if loaded:
        file, like = tmp_path / "model.safetensors", jax.eval_shape(lambda: PARAMS)
        js.save(file, js.apply_masks(PARAMS, masks), masks)
        fn, fast = js.load_sparse(file, mlp, like, X[:1], only_if_faster=False)
    else:
        options = {"only_if_faster": False, "implementation": "xla"}
        fn, fast = js.accelerate(mlp, PARAMS, masks, X[:1], **options)
    expected = np.maximum(X @ (UP * masks["up/kernel"]), 0) @ (DOWN * masks["down/kernel"])
    assert isinstance(fast["up"]["kernel"], js.SparseWeight)
    for rows in (1, 64):
        assert_close(jax.jit(fn)(fast, X[:rows]), expected[:rows])


@pytest.mark.slow
@pytest.mark.accelerator
@pytest.mark.parametrize("pattern", [js.Unstructured(0.75), js.Block(0.75, (8, 8))], ids=str)
def test_a_step_in_sparse_form_follows_the_masked_gradient(pattern):
    params, masks = js.prune({"w": UP}, js.Rule(pattern, where="w"))
    fast_fn, fast = js.accelerate(linear, params, masks, X, trainable=True)
    tx = js.sparsify(optax.sgd(0.01))
    grads = jax.grad(lambda fast: optax.l2_loss(fast_fn(fast, X)).sum(), allow_int=True)(fast)
    updates, _ = tx.update(grads, tx.init(fast), fast)
    trained, _ = js.to_dense(optax.apply_updates(fast, updates))
    weight = np.asarray(params["w"])
    assert isinstance(fast["w"], js.TrainableWeight)
    assert_close(trained["w"], weight - 0.01 * (X.T @ X @ weight) * masks["w"])


@pytest.mark.accelerator
def test_distilling_finds_the_least_squares_weights():
    x, dense, kept = normal(256, 16), {"w": UP}, np.arange(16) < 8
    masks = {"w": np.tile(kept[:, None], 32)}
    options = {"masks": masks, "steps": 40, "optimizer": optax.sgd(100.0), "loss": "mse"}
    trained = js.distill(linear, dense, [x], teacher=(linear, dense), progress=False, **options)
    assert_close(trained.params["w"][:8], np.linalg.lstsq(x[:, kept], x @ UP)[0])
    assert not trained.params["w"][8:].any()


@pytest.mark.accelerator
def test_sensitivity_is_the_error_of_pruning_each_weight():
    table = js.sensitivity(linear, {"w": UP}, [X], [NM], progress=False)
    expected = relative_error(X @ (UP * top_in_groups(abs(UP), 2, 4)), X @ UP) ** 2
    assert table["w"][0] == pytest.approx(expected, rel=0.02)


@pytest.mark.accelerator
def test_a_language_model_decodes_to_the_logits_of_transformers():
    folder = ROOT / "tests" / "data" / "language_models"
    model, params = js.models.load(folder / "qwen2")
    with np.load(folder / "logits.npz") as reference:
        ids, expected = reference["ids"], reference["qwen2"][:, -1]
    logits, _ = jax.jit(model.decode)(params, ids, model.empty_cache(*ids.shape), 0)
    assert_close(logits, expected)


@pytest.mark.slow
@pytest.mark.accelerator
def test_a_language_models_perplexity_and_greedy_tokens():
    folder = ROOT / "tests" / "data" / "language_models"
    model, params = js.models.load(folder / "gpt2")
    with np.load(folder / "logits.npz") as reference:
        ids, logits = reference["ids"], np.float64(reference["gpt2"])[:, :-1]
    losses = (
        np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, ids[:, 1:, None], 2)[..., 0]
    )
    perplexity = js.models.perplexity(model.logits, params, ids, progress=False)
    assert np.log(perplexity) == pytest.approx(losses.mean(), rel=0.02)

    new = js.models.generate(model.decode, params, ids[:, :2], model.empty_cache(len(ids), 6), 4)
    logits = np.asarray(jax.jit(model.logits)(params, np.c_[ids[:, :2], new]))[:, 1:-1]
    assert_close(np.take_along_axis(logits, new[..., None], 2)[..., 0], logits.max(-1))
