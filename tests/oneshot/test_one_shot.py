import collections
import functools
import io

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rich.console
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse as js
from jaxsparse.calibration import schedule, statistics
from tests.oneshot.helper import (
    HALF,
    Spy,
    assert_close,
    correlated,
    gram_of,
    normal,
    relative_error,
    spied,
)

X = correlated(4, 6, 8)
EVERY = js.Rule(HALF, where="*")


def blocks(depth):
    """Named so that the tree's order is the reverse of the order of execution."""
    return {
        f"b{depth - i:02}": {
            name: normal(8, 8, seed=2 * i + (name == "up")) / 4 for name in ("up", "down")
        }
        for i in range(depth)
    }


def block(p, x, xp=jnp):
    return x + xp.tanh(x @ p["up"]) @ p["down"]


def model(params, x, xp=jnp):
    for name in sorted(params, reverse=True):
        x = block(params[name], x, xp)
    return x


def layer_inputs(params, x):
    """The input of each layer, in NumPy."""
    for name in sorted(params, reverse=True):
        yield x
        yield np.tanh(x @ np.asarray(params[name]["up"], np.float32))
        x = block(params[name], x, np)


def test_each_layer_sees_the_pruned_ones_before_it():
    params = blocks(3)
    result, spy = spied(model, params, [X])
    assert list(result.layers) == [f"b0{i}/{name}" for i in (3, 2, 1) for name in ("up", "down")]
    for gram, x in zip(spy.grams, layer_inputs(result.params, X), strict=True):
        assert_close(gram, gram_of(x))
    assert all(layer.time > 0 and layer.tokens == 24 for layer in result.layers.values())
    assert all(np.all(leaf != 0) for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize("offload", [False, True])
def test_a_generator_that_reuses_its_buffer_and_ends_short(offload):
    x = np.concatenate([X, 2 * X, X[:1] + 1])

    def batches():
        buffer = np.empty_like(X)
        for start in (0, 4, 8):
            part = x[start : start + 4]
            buffer[: len(part)] = part
            yield buffer[: len(part)]

    result, spy = spied(model, blocks(1), batches(), offload=offload)
    for gram, inputs in zip(spy.grams, layer_inputs(result.params, x), strict=True):
        assert_close(gram, gram_of(inputs))


def scanned(stack, x):
    return jax.lax.scan(lambda x, p: (block(p, x), None), x, stack)[0]


def indexed(stack, x):
    for i in range(len(stack["up"])):
        x = block({name: leaf[i] for name, leaf in stack.items()}, x)
    return x


def stacked(params):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *params.values())


def test_scanned_layers_are_pruned_like_the_same_layers_written_out():
    unrolled, _ = spied(model, blocks(3), [X], correct_drift=True)
    result, _ = spied(scanned, stacked(blocks(3)), [X], correct_drift=True)
    expected = stacked({name: unrolled.params[name] for name in blocks(3)})
    jax.tree.map(assert_close, result.params, expected)
    errors = [unrolled.layers[f"{name}/up"].error for name in blocks(3)]
    assert result.layers["up"].slice_errors == pytest.approx(errors, 1e-3)


@pytest.mark.parametrize(("fn", "arrange"), [(model, dict), (scanned, stacked), (indexed, stacked)])
def test_depth_adds_no_compilation_no_second_pass_and_no_memory(fn, arrange, monkeypatch):
    compiled, products, held = set(), [], []
    run = schedule.Segment.run

    def watched(segment, activations, weights):
        compiled.add(segment.compiled)
        products.extend(op for op in segment.program.ops if op.name == "dot_general")
        held.append(len(activations._arrays))
        return run(segment, activations, weights)

    monkeypatch.setattr(schedule.Segment, "run", watched)
    spied(fn, arrange(blocks(12)), [X])
    assert len(compiled) <= 4
    assert len(products) == 2 * 12 - 1  # Nothing needs the last layer's result.
    assert max(held) == 2


def test_attention_shares_one_gram_matrix_and_stays_bfloat16(monkeypatch):
    layer = nn.MultiHeadDotProductAttention(2, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), X)
    params = jax.tree.map(lambda leaf: jnp.asarray(normal(*leaf.shape), leaf.dtype), shapes)
    measure, calls = statistics.measure, []
    monkeypatch.setattr(statistics, "measure", lambda *args: calls.append(0) or measure(*args))
    result, spy = spied(layer.apply, params, [X])
    assert (len(calls), len(spy.grams)) == (2, 4)
    assert_close(spy.grams[0], gram_of(X.astype(jnp.bfloat16).astype("f")))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(result.params)} == {"bfloat16"}


def test_a_flax_scan_with_remat_a_tied_head_and_padding():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dense(8, use_bias=False)(jnp.tanh(x)), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, ids):
            words = nn.Embed(8, 8, name="words")
            layers = nn.scan(
                nn.remat(Layer), variable_axes={"params": 1}, split_rngs={"params": True}, length=2
            )
            return words.attend(layers(name="layers")(words(ids[:, :-1]), None)[0])

    ids, table = np.arange(28).reshape(4, 7) % 8, normal(8, 8)
    params = {"words": {"embedding": table}, "layers": {"Dense_0": {"kernel": normal(8, 2, 8)}}}
    spec = [js.Rule(HALF, where="embedding"), HALF]
    result, spy = spied(Net().apply, {"params": params}, [ids], spec, valid=lambda ids: ids != 0)
    x = table[ids[:, :-1][ids[:, :-1] != 0]]
    for index, kernel in enumerate(
        result.params["params"]["layers"]["Dense_0"]["kernel"].swapaxes(0, 1)
    ):
        assert_close(spy.grams[index], gram_of(np.tanh(x)))
        x = x + np.tanh(x) @ kernel
    assert_close(spy.grams[2], gram_of(x))


def test_a_weight_that_feeds_itself_is_calibrated_on_both_uses():
    def fn(p, x):
        return jnp.tanh(jnp.tanh(x @ p["shared"]) @ p["shared"]) @ p["last"]

    shared = normal(8, 8)
    result, spy = spied(fn, {"shared": shared, "last": normal(8, 8, seed=1)}, [X])
    assert_close(spy.grams[0], gram_of(np.concatenate([X, np.tanh(X @ shared)])))
    pruned = result.params["shared"]
    assert_close(spy.grams[1], gram_of(np.tanh(np.tanh(X @ pruned) @ pruned)))


@pytest.mark.parametrize("transposed", [False, True])
def test_drift_correction_aims_at_the_dense_residual_stream(transposed):
    def fn(params, x):
        if not transposed:
            return model(params, x)
        for name in ("b02", "b01"):
            hidden = jnp.tanh(x @ params[name]["up"]).reshape(24, 8)
            x = x + (params[name]["down"].T @ hidden.T + 0.0).T.reshape(x.shape)
        return x

    params = blocks(2)
    spy = Spy(correct_drift=True, damping=1e-9)
    result = js.one_shot(fn, params, [X], HALF, solver=spy)
    *_, stream, hidden = (x.reshape(24, 8) for x in layer_inputs(result.params, X))
    dense_stream = block(params["b02"], X, np).reshape(24, 8)
    wanted_up = dense_stream @ params["b01"]["up"]
    wanted_down = model(params, X, np).reshape(24, 8) - stream
    for got, x, wanted in [
        (spy.weights[2], stream, wanted_up),
        (spy.weights[3], hidden, wanted_down),
    ]:
        best = x @ np.linalg.lstsq(x, wanted)[0]
        assert relative_error(x @ got, best) < 1e-4


def test_drift_is_not_corrected_where_a_router_has_moved_the_tokens():
    def fn(p, x):
        h = x.reshape(24, 8) @ p["first"]
        order = jnp.argsort(h[:, 0])
        return (h + (h[order] @ p["expert"])[jnp.argsort(order)]) @ p["last"]

    params = {name: normal(8, 8, seed=i) for i, name in enumerate(["first", "expert", "last"])}
    _, spy = spied(fn, params, [X], correct_drift=True)
    np.testing.assert_array_equal(spy.weights[1], params["expert"])
    assert relative_error(spy.weights[2], params["last"]) > 0.01


def test_the_uses_of_a_shared_block_do_not_each_cancel_the_streams_error():
    def fn(p, x, xp=jnp):
        for _ in range(8):
            x = block(p, x, xp)
        return x

    params, x = blocks(1)["b01"], correlated(64, 6, 8)
    params["down"] /= 4
    corrected, plain = (
        relative_error(fn(result.params, x, np), fn(params, x, np))
        for solver in (js.ADMM(), js.ADMM(correct_drift=False))
        for result in [js.one_shot(fn, params, [x], js.NM(2, 4), solver=solver)]
    )
    assert corrected < 1.2 * plain


def test_logits_that_are_masked_with_infinity_are_no_drift():
    def fn(p, x, masked):
        bias = jnp.where(x > 0, jnp.float32(masked), jnp.float32(0))
        return jnp.tanh(x @ p["up"]) @ p["down"] + bias

    infinite, finite = (
        spied(functools.partial(fn, masked=each), blocks(1)["b01"], [X], correct_drift=True)[0]
        for each in (-np.inf, -1)
    )
    assert_close(infinite.params["down"], finite.params["down"])


def test_a_dense_model_that_overflows_is_named():
    def fn(p, x):
        return jnp.exp(1e3 * jnp.abs(x @ p["up"])) @ p["down"]

    solver = returning(np.zeros((8, 8), "f"), np.zeros((8, 8), bool))
    type(solver).correct_drift = True
    with pytest.raises(ValueError, match="dense model gives 'down' inputs that hold NaN"):
        js.one_shot(fn, blocks(1)["b01"], [X], HALF, solver=solver)


def test_params_may_hold_plain_numbers_and_batches_another_librarys_tensors():
    class Tensor:
        def __array__(self, dtype=None):
            return X

    params = {"w": normal(8, 8), "scale": 0.5, "name": "tiny"}
    result, spy = spied(lambda p, x: (p["scale"] * x) @ p["w"], params, [Tensor()])
    assert_close(spy.grams[0], gram_of(X / 2))
    assert (result.params["scale"], result.params["name"]) == (0.5, "tiny")


def test_costlier_methods_do_less_damage_on_new_data():
    params, x, unseen = blocks(3), correlated(64, 6, 8), correlated(64, 6, 8, seed=1)
    solvers = [js.Wanda(), js.SparseGPT(), js.ADMM(correct_drift=False), js.ADMM()]
    damage = []
    for solver in solvers:
        result = js.one_shot(model, params, x.reshape(16, 4, 6, 8), js.NM(2, 4), solver=solver)
        assert all(
            ((leaf != 0).reshape(2, 4, 8).sum(1) == 2).all()
            for leaf in jax.tree.leaves(result.params)
        )
        damage.append(relative_error(model(result.params, unseen, np), model(params, unseen, np)))
    assert damage == sorted(damage, reverse=True)


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_sharded_params_keep_their_sharding_and_their_result(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)
    specs = {"up": P(None, None, "model"), "down": P(None, "model")}
    plain = stacked(blocks(2))
    params = {k: jax.device_put(v, NamedSharding(mesh, specs[k])) for k, v in plain.items()}
    out = P("data") if kind == AxisType.Explicit else None

    def fn(stack, x):
        def step(x, p):
            return x + jnp.matmul(jnp.tanh(x @ p["up"]), p["down"], out_sharding=out), None

        return jax.lax.scan(step, x, stack)[0]

    options = {"correct_drift": True, "valid": lambda x: np.arange(4) < 3, "offload": True}
    with jax.set_mesh(mesh):
        result, _ = spied(
            fn, params, [jax.device_put(X, NamedSharding(mesh, P("data")))], **options
        )
    expected, _ = spied(scanned, plain, [X], **options)
    for path, old in params.items():
        assert_close(result.params[path], expected.params[path])
        assert result.params[path].sharding.is_equivalent_to(old.sharding, 3)
        assert result.masks[path].sharding.is_equivalent_to(old.sharding, 3)


def test_a_prior_holds_and_its_other_masks_are_kept():
    params = blocks(1)
    prior = {f"b01/{name}": normal(8, 8, seed=9) > -0.7 for name in ("up", "down")}
    rule = js.Rule(js.NM(2, 4), where="down")
    result = js.one_shot(model, params, [X], rule, prior=prior, solver=js.Wanda())
    np.testing.assert_array_equal(result.masks["b01/up"], prior["b01/up"])
    np.testing.assert_array_equal(result.params["b01"]["up"] != 0, prior["b01/up"])
    norms = np.sqrt(np.diag(gram_of(list(layer_inputs(result.params, X))[1])))[:, None]
    scores = (abs(params["b01"]["down"]) * norms * prior["b01/down"]).reshape(2, 4, 8)
    expected = (scores > np.median(scores, 1, keepdims=True)).reshape(8, 8)
    np.testing.assert_array_equal(result.masks["b01/down"], expected)


def test_a_global_budget_is_shared_by_magnitude():
    params = blocks(1)
    params["b01"]["up"] *= 3
    rule = js.Rule(js.Unstructured(0.6), spread="global")
    result = js.one_shot(model, params, [X], rule, solver=js.Wanda())
    sizes = np.abs([params["b01"]["down"], params["b01"]["up"]])
    expected = (sizes > np.sort(sizes, None)[round(0.6 * 128) - 1]).sum((1, 2))
    assert [np.count_nonzero(mask) for mask in result.masks.values()] == expected.tolist()


def test_a_registered_function_prunes_its_weight_before_the_next_is_calibrated():
    def top_half(weight, pattern, context):
        return 2 * weight, jnp.asarray(np.tri(8, dtype=bool))

    params = blocks(1)
    result, spy = spied(model, params, [X], registry=js.Registry().add("up", prune_fn=top_half))
    assert result.layers["b01/up"].fallback == "pruned by its prune_fn"
    assert_close(spy.grams[0], gram_of(np.tanh(X @ np.tril(2 * params["b01"]["up"]))))


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_shows_progress(progress, monkeypatch):
    screen = io.StringIO()
    console = rich.console.Console(file=screen, force_terminal=True, force_interactive=True)
    monkeypatch.setattr(rich.console, "Console", lambda **_: console)
    spied(model, blocks(1), [X], progress=progress)
    assert ("2/2" in screen.getvalue()) == progress


def returning(*result):
    return collections.namedtuple("Faulty", "solve")(lambda *_, **__: result)


def with_a_mutable_array(params, x):
    total = jax.new_ref(x)
    total[...] += x
    return model(params, total[...])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batches": iter([])}, "batches is empty"),
        ({"batches": {"x": X}}, r"give \[batch\]"),
        ({"batches": [[1, 2, 3]]}, r"holds no array: \[1, 2, 3\]"),
        ({"batches": [(X, np.array(["text"]))]}, "holds an array of text"),
        ({"fn": lambda _, x: model(blocks(1), x), "spec": EVERY}, "not depend on its params"),
        ({"fn": lambda p, _: model(p, X)}, "not depend on its batch"),
        ({"batches": [X, X * np.nan]}, "inputs of 'b01/up' hold NaN"),
        (
            {"params": {"b01": blocks(1)["b01"] | {"up": np.full((8, 8), np.nan)}}},
            "'b01/up' holds NaN",
        ),
        (
            {"fn": lambda p, x: model(p[0], x) * p[1], "params": [blocks(1), np.float32([np.nan])]},
            "'1' holds 1 NaN",
        ),
        ({"solver": js.Wanda}, r"Give js.ADMM\(\)"),
        ({"solver": "wanda"}, "is not a solver"),
        ({"solver": returning(X)}, "did not return the pair"),
        ({"solver": returning(np.ones((8, 8)), np.ones((8, 8)))}, "must be a mask"),
        ({"solver": returning(np.full((8, 8), np.inf), np.ones((8, 8), bool))}, "not finite"),
        ({"spec": js.Rule(HALF, score=js.scores.lamp)}, "the solver ranks the weights"),
        ({"spec": js.Rule(HALF, where="upp")}, "b01/up"),
        ({"prior": {"b01/up": np.ones((8, 4), bool)}}, "prior mask 'b01/up' has shape"),
        ({"fn": with_a_mutable_array}, "mutable array"),
    ],
)
def test_bad_input_is_refused(change, message):
    solver = returning(np.ones((8, 8), "f"), np.ones((8, 8), bool))
    arguments = {"fn": model, "params": blocks(1), "batches": [X], "spec": HALF, "solver": solver}
    with pytest.raises((TypeError, ValueError, FloatingPointError), match=message):
        js.one_shot(**arguments | change)


def test_dropout_that_fn_turns_on_is_reported():
    def fn(params, x):
        return model(params, x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape))

    with pytest.warns(js.PruningWarning, match="training mode: it draws random numbers"):
        spied(fn, blocks(1), [X])
