"""The jittable public functions as programs, for the tests that lower or compile them.

Each builder takes the shape of a weight and returns `(fn, *args)`. Arguments are only shapes,
except where a rewrite needs values. To cover a new function, add an entry here.
"""

import functools
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxsparse as js
from jaxsparse.models.architectures import llama

KEY = jax.random.key(0)
HALF, NM = js.Unstructured(0.5), js.NM(2, 4)
NINETY = js.Unstructured(0.9)
TOKENS = 2048
ADAMW = optax.adamw(1e-3)


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def layers(shape, count, dtype=jnp.float32):
    return {f"layer{index}": {"kernel": array(*shape, dtype=dtype)} for index in range(count)}


def init(make_optimizer, params):
    """The optimizer and the shapes of its state. It is built from masks that are never made."""
    built = []

    def build(params):
        masks = {path: weight > 0 for path, weight in js.state_dict(params).items()}
        built.append(make_optimizer(masks))
        return built[0].init(params)

    state = jax.eval_shape(build, params)
    return built[0], state


def dense_step(make_optimizer, shape, count=3):
    params = layers(shape, count)
    tx, state = init(make_optimizer, params)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step, params, state, params


def table_step(shape, count=3, apply=js.embedding.apply_updates, **options):
    params = {f"table{index}": array(8 * shape[1], shape[0]) for index in range(count)}
    tx, state = init(lambda masks: js.embedding.adagrad(0.1, masks=masks, **options), params)

    def loss(params, ids):
        return sum((js.embedding.lookup(table, ids) ** 2).sum() for table in params.values())

    def step(params, state, ids):
        _, grads = js.embedding.value_and_grad(loss, "**")(params, ids)
        updates, state = tx.update(grads, state, params)
        rate = js.embedding.effective_learning_rate(state, "table0", ids)
        return apply(params, updates), state, rate

    return step, params, state, array(TOKENS, dtype=jnp.int32)


OPTIMIZERS = {
    "fixed": lambda masks: js.sparsify(ADAMW, masks),
    "packed": lambda masks: js.sparsify(ADAMW, masks, packed=True),
    "mask_updates": lambda masks: optax.chain(ADAMW, js.mask_updates(masks)),
    "STE": lambda _: js.sparsify(ADAMW, js.STE(NM)),
    "Gradual": lambda _: js.sparsify(ADAMW, js.Gradual(js.Rule(HALF, spread="erk"), end=999)),
    "ACDC": lambda masks: js.sparsify(ADAMW, js.ACDC(NM, end=999, period=9, prior=masks)),
    "RigL": lambda masks: js.sparsify(ADAMW, js.RigL(masks, end=999)),
    "SET": lambda masks: js.sparsify(ADAMW, js.SET(masks, end=999, key=KEY), packed=True),
}
DENSE_STEPS = {name: functools.partial(dense_step, make) for name, make in OPTIMIZERS.items()}
"""`(params, state, grads)` to `(params, state)`."""

TABLE_STEPS = {
    "adagrad": table_step,
    "row-wise adagrad": functools.partial(table_step, row_wise=True, dedup=None),
}
"""`(params, state, ids)` to `(params, state, rates)`."""


def pruning(rule, shape):
    def prune(params, grads, key):
        pruned, masks = js.prune(params, rule, grads=grads, key=key)
        verdict = rule.pattern.check(pruned["layer0"]["kernel"])
        return (
            js.apply_masks(pruned, masks),
            js.mask_tree(masks, params),
            js.density(pruned),
            verdict,
        )

    params = layers(shape, 2 if rule.spread == "global" else 1, jnp.bfloat16)
    return prune, params, params, KEY


RULES = {
    "global taylor": js.Rule(HALF, score=js.scores.taylor, spread="global"),
    "per output": js.Rule(js.Unstructured(0.5, per_output=True)),
    "2:4": js.Rule(NM),
    "random 16:32": js.Rule(js.NM(16, 32), score=js.scores.random),
    "transposable 2:4": js.Rule(js.TransposableNM(2, 4)),
    "transposable 4:8": js.Rule(js.TransposableNM(4, 8)),
    "blocks": js.Rule(js.Block(0.5, (8, 8))),
    "channels": js.Rule(js.Channel(0.5)),
    "lamp": js.Rule(NM, score=js.scores.lamp),
}
PRUNING = {name: functools.partial(pruning, rule) for name, rule in RULES.items()}


def solving(solver, pattern, shape):
    """The layer with more inputs, which costs a solver the most."""
    outputs, inputs = shape
    weight, gram = array(inputs, outputs, dtype=jnp.bfloat16), array(inputs, inputs)
    return lambda weight, gram: solver.solve(weight, gram, pattern), weight, gram


SOLVERS = {
    f"{type(solver).__name__} {name}": functools.partial(solving, solver, pattern)
    for solver in (js.Wanda(), js.SparseGPT(), js.ADMM())
    for name, pattern in {"2:4": NM, "50%": HALF}.items()
}


def state_access(shape):
    def access(params):
        state = js.sparsify(ADAMW, js.STE(NM), packed=True).init(params)
        new = js.set_masks(state, {path: ~mask for path, mask in js.get_masks(state).items()})
        return new, js.mask_metrics(new, state)

    return access, layers(shape, 1)


def batch_norm(shape):
    def loss(x, scale):
        y, mean, var = js.nn.bn_add_act(x, x, scale, scale)
        y = js.nn.bn_add_act_inference(y, x, scale, scale, mean, var)
        layer = js.nn.linen.BatchNormAddAct(use_running_average=False)
        y, _ = layer.apply(layer.init(KEY, y, x), y, x, mutable="batch_stats")
        return js.nn.nnx.BatchNormAddAct(shape[0], rngs=nnx.Rngs(0))(y, x).sum()

    return jax.grad(loss, (0, 1)), array(TOKENS, shape[0]), array(shape[0])


def mlp(params, x):
    hidden = js.graph.tag(jax.nn.relu(x @ params["up"]["kernel"]), "hidden")
    return hidden @ params["down"]["kernel"]


def mlp_inputs(shape):
    up, down = (np.ones(each, jnp.bfloat16) for each in (shape, shape[::-1]))
    return {"up": {"kernel": up}, "down": {"kernel": down}}, np.ones((8, shape[0]), jnp.bfloat16)


def shrunk(shape):
    params, x = mlp_inputs(shape)
    masks = {"up/kernel": np.broadcast_to(np.arange(shape[1]) % 2 == 0, shape)}
    return *js.shrink(mlp, params, masks, x), x


def folded(shape):
    model = nn.Sequential([nn.Dense(shape[0]), nn.BatchNorm(use_running_average=True)])
    x = np.ones((8, shape[0]), np.float32)
    variables = jax.tree.map(
        lambda a: np.ones(a.shape, a.dtype), jax.eval_shape(model.init, KEY, x)
    )
    return *js.fold_batch_norm(model.apply, variables, x), x


@functools.cache
def sparse_weight(shape, kind):
    """A bfloat16 weight, 2:4 or with 50% or 90% pruned at random."""
    rng = np.random.default_rng(0)
    if kind == "2:4":
        mask = np.broadcast_to(np.arange(shape[0])[:, None] % 4 < 2, shape)
    else:
        mask = rng.integers(10, size=shape, dtype=np.uint8) < {"50%": 5, "90%": 1}[kind]
    return js.to_sparse(np.ones(shape, jnp.bfloat16), mask)


def sparse_product(shape, kind="2:4", rows=1):
    multiply = functools.partial(js.sparse_matmul, implementation="xla")
    return multiply, array(rows, shape[0], dtype=jnp.bfloat16), sparse_weight(shape, kind)


def accelerated(shape):
    params, x = mlp_inputs(shape)
    masks = {"up/kernel": np.broadcast_to(np.arange(shape[0])[:, None] % 4 < 2, shape)}
    return *js.accelerate(mlp, params, masks, x, only_if_faster=False, implementation="xla"), x


def residual_loss(params, x):
    for layer in params.values():
        x = x + jnp.tanh(x @ layer["kernel"])[:, : x.shape[1]]
    return (x**2).sum()


def sparse_form_step(shape, pattern=NINETY, method=None, count=1, rows=256):
    """The gradient and an update of some layers in sparse form."""
    x = array(rows, shape[0])
    fast_fn, fast = js.init_sparse(
        residual_loss,
        lambda _: jax.tree.map(jnp.ones_like, layers(shape, count)),
        pattern,
        x,
        key=KEY,
        candidates=float(isinstance(method, js.GSE)),
    )
    tx = js.sparsify(ADAMW, method)

    def step(fast, state, x):
        updates, state = tx.update(jax.grad(fast_fn, allow_int=True)(fast, x), state, fast)
        return optax.apply_updates(fast, updates), state

    return step, fast, jax.eval_shape(tx.init, fast), x


def decoding(shape):
    """One block of a Llama."""
    sizes = {"width": shape[0], "mlp_width": shape[1], "heads": shape[0] // 32, "key_heads": 2}
    config = llama.Config(
        vocab=1024, positions=TOKENS, depth=1, head_size=32, frequencies=(1.0,) * 16, **sizes
    )
    model, ids = js.models.LanguageModel(llama.Llama(config), Path()), array(1, 1, dtype=jnp.int32)
    params = jax.eval_shape(model.module.init, KEY, ids)["params"]
    return model.decode, params, ids, model.empty_cache(1, TOKENS), array(dtype=jnp.int32)


OTHERS = {
    "get_masks and set_masks": state_access,
    "batch norm": batch_norm,
    "subgraph": lambda shape: (js.graph.subgraph(mlp, "hidden"), *mlp_inputs(shape)),
    "find_permutation": lambda shape: (lambda s: js.find_permutation(s, NM), array(*shape)),
    "shrink": shrunk,
    "fold_batch_norm": folded,
    "sparse_matmul": sparse_product,
    "accelerate": accelerated,
    "decode": decoding,
    "todense": lambda shape: (js.SparseWeight.todense, sparse_weight(shape, "2:4")),
}

PROGRAMS = DENSE_STEPS | TABLE_STEPS | PRUNING | SOLVERS | OTHERS
