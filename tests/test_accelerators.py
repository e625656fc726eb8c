"""Everything jittable lowers for GPUs and TPUs, and nothing in it goes back to the host."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxsparse as js

KEY = jax.random.key(0)
HALF, NM = js.Unstructured(0.5), js.NM(2, 4)
RNG = np.random.default_rng(0)
W, X = RNG.standard_normal((8, 8), np.float32), RNG.standard_normal((16, 8), np.float32)
PARAMS = {"a": {"kernel": W}, "b": {"kernel": W.T}}
MASKS = {"a/kernel": W > 0, "b/kernel": np.arange(64).reshape(8, 8) < 32}
LARGE = {"kernel": jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)}
IDS = np.array([1, 3, 1], np.int32)

PATTERNS = [
    HALF,
    js.Unstructured(0.5, per_output=True),
    NM,
    js.NM(16, 32),
    js.TransposableNM(2, 4),
    js.TransposableNM(4, 8),
    js.Block(0.5, (2, 2)),
    js.Channel(0.5),
]
METHODS = {
    "fixed": MASKS,
    "Gradual": js.Gradual(js.Rule(HALF, spread="global"), end=2, every=1),
    "RigL": js.RigL(MASKS, end=3, every=1),
    "SET": js.SET(MASKS, end=3, every=1, key=KEY),
    "STE": js.STE(NM),
    "ACDC": js.ACDC(NM, end=3, period=1),
}


def mlp(params, x):
    hidden = js.graph.tag(jax.nn.relu(x @ params["a"]["kernel"]), "hidden")
    return hidden @ params["b"]["kernel"]


def training(tx):
    def step(params, state, x):
        grads = jax.grad(lambda params: mlp(params, x).mean())(params)
        updates, new = tx.update(grads, state, params)
        new = js.set_masks(new, js.get_masks(new))
        return optax.apply_updates(params, updates), new, js.mask_metrics(new, state)

    return step, PARAMS, tx.init(PARAMS), X


def embedding_training(**options):
    tables = js.embedding.adagrad(0.1, masks={"a/kernel": W > 0}, **options)
    tx = js.embedding.partition("a", tables, optax.sgd(0.1))

    def loss(params, ids):
        return (js.embedding.lookup(params["a"]["kernel"], ids) @ params["b"]["kernel"]).sum()

    def step(params, state, ids):
        _, grads = js.embedding.value_and_grad(loss, "a")(params, ids)
        updates, state = tx.update(grads, state, params)
        rate = js.embedding.effective_learning_rate(state, "a/kernel", ids)
        return js.embedding.apply_updates(params, updates), state, rate

    return step, PARAMS, tx.init(PARAMS), IDS


def fused_training():
    def loss(x, scale):
        y, mean, var = js.nn.bn_add_act(x, x, scale, scale)
        return (y + js.nn.bn_add_act_inference(x, x, scale, scale, mean, var)).sum()

    return jax.grad(loss, (0, 1)), X, W[0]


def fused_layers(x):
    layer = js.nn.linen.BatchNormAddAct(use_running_average=False)
    y, _ = layer.apply(layer.init(KEY, x, x), x, x, mutable="batch_stats")
    return js.nn.nnx.BatchNormAddAct(8, rngs=nnx.Rngs(0))(y, x)


def folded():
    model = nn.Sequential([nn.Dense(8), nn.BatchNorm(use_running_average=True)])
    return *js.fold_batch_norm(model.apply, model.init(KEY, X), X), X


def pruning(spec):
    def prune(params, key):
        pruned, masks = js.prune(params, spec, grads=params, key=key)
        return js.apply_masks(pruned, masks), js.mask_tree(masks, params), js.density(pruned)

    return prune, PARAMS, KEY


TRAINING_STEPS = {
    **{
        f"sparsify {name}": lambda m=method: training(js.sparsify(optax.adamw(0.1), m))
        for name, method in METHODS.items()
    },
    "packed": lambda: training(js.sparsify(optax.adam(0.1), METHODS["RigL"], packed=True)),
    "mask_updates": lambda: training(optax.chain(optax.sgd(0.1), js.mask_updates(MASKS))),
    "adagrad": embedding_training,
    "row-wise adagrad": lambda: embedding_training(row_wise=True, dedup=None),
    "bn_add_act": fused_training,
}
OTHERS = {
    **{
        repr(each): lambda p=each: (lambda w: (p.mask(w), p.check(w)), LARGE["kernel"])
        for each in PATTERNS
    },
    **{
        f"{score} {spread}": lambda s=score, d=spread: pruning(js.Rule(HALF, score=s, spread=d))
        for score, spread in [
            (js.scores.magnitude, "global"),
            (js.scores.random, "erk"),
            (js.scores.lamp, "global"),
            (js.scores.taylor, "uniform"),
        ]
    },
    **{
        f"{type(solver).__name__} {pattern}": lambda s=solver, p=pattern: (
            lambda weight, gram: s.solve(weight, gram, p),
            W,
            X.T @ X,
        )
        for solver in (js.Wanda(), js.SparseGPT(), js.ADMM())
        for pattern in (HALF, NM)
    },
    "init": lambda: (js.sparsify(optax.adam(0.1), METHODS["STE"]).init, PARAMS),
    "fused layers": lambda: (fused_layers, X),
    "subgraph": lambda: (js.graph.subgraph(mlp, "hidden"), PARAMS, X),
    "shrink": lambda: (*js.shrink(mlp, PARAMS, MASKS, X), X),
    "fold_batch_norm": folded,
}


@pytest.mark.parametrize("name", TRAINING_STEPS | OTHERS)
def test_lowers_for_accelerators_without_the_host(name):
    fn, *args = (TRAINING_STEPS | OTHERS)[name]()
    lowered = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda", "tpu"))
    program = lowered.as_text()
    assert "func.func public @main" in program
    assert not re.findall(r"callback|lapack|stablehlo\.(?:infeed|outfeed|send|recv)", program)


@pytest.mark.parametrize("name", TRAINING_STEPS)
def test_training_steps_transfer_nothing(name):
    fn, *args = TRAINING_STEPS[name]()
    step, args = jax.jit(fn), jax.device_put(args)
    with jax.transfer_guard("disallow"):
        results = [step(*args) for _ in range(2)]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(results)))
