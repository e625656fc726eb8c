import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxsparse.graph import TagInfo, list_tags, subgraph, tag
from tests.graph.helper import assert_close, normal, primitives

PARAMS = {"body": normal(3, 3), "one": normal(3), "two": normal(3)}
X = normal(4, 3)
H = np.tanh(X @ PARAMS["body"])
FED = normal(4, 3, seed=1)
SHAPE = jax.ShapeDtypeStruct(X.shape, X.dtype)


def model(params, x):
    h = tag(jnp.tanh(tag(x, "x") @ params["body"]), "hidden")
    loss1 = tag(jnp.sin(h @ params["one"]).sum(), "loss1")
    return loss1, checkpoint_name(jnp.cos(h @ params["two"]).sum(), "loss2")


def loss1(h):
    return np.sin(h @ PARAMS["one"]).sum()


def test_fetching_one_loss_drops_the_other():
    g = subgraph(model, fetch=["loss1"])
    left = primitives(g, PARAMS, X)
    assert (left["dot_general"], left["sin"], left["cos"]) == (2, 1, 0)
    assert_close(g(PARAMS, X), {"loss1": loss1(H)})


def test_fetching_everything_drops_nothing():
    g = subgraph(model, fetch=["loss2", "loss1", "hidden"])
    assert primitives(g, PARAMS, X) == primitives(model, PARAMS, X)
    result = g(PARAMS, X)
    assert list(result) == ["loss2", "loss1", "hidden"]
    assert_close((result["loss1"], result["loss2"]), model(PARAMS, X))


def test_feeding_drops_all_that_is_above():
    g = subgraph(model, fetch="loss1")
    left = primitives(lambda h: g(PARAMS, SHAPE, feed={"hidden": h}), FED)
    assert (left["dot_general"], left["tanh"]) == (1, 0)
    params = PARAMS | {"body": jax.ShapeDtypeStruct((3, 3), np.float32)}
    assert_close(g(params, SHAPE, feed={"hidden": FED})["loss1"], loss1(FED))


def test_a_fed_value_and_a_tagged_input_can_be_fetched():
    g = subgraph(model, fetch=["hidden", "x"])
    assert set(primitives(g, PARAMS, X, feed={"hidden": FED})) == {"batch_first", "name"}
    result = g(PARAMS, X, feed={"hidden": FED})
    assert_close(result, {"hidden": FED, "x": X}, 0)
    assert all(isinstance(value, jax.Array) for value in result.values())


def test_a_route_round_the_fed_value_still_runs():
    g = subgraph(lambda x: tag(tag(jnp.sin(x), "branch") + jnp.cos(x), "sum"), "sum")
    left = primitives(g, X, feed={"branch": FED})
    assert (left["sin"], left["cos"]) == (0, 1)
    assert_close(g(X, feed={"branch": FED})["sum"], FED + np.cos(X))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_feeding_a_tag_whose_result_was_thrown_away_is_refused(wrap):
    def fn(x):
        tag(x, "x")
        return tag(2 * x, "y")

    assert_close(subgraph(wrap(fn), "x")(X, feed={"x": FED})["x"], FED)
    with pytest.raises(ValueError, match="a feed would change nothing"):
        subgraph(wrap(fn), "y")(X, feed={"x": FED})


@pytest.mark.parametrize("value", [X, 1.5, 3, None, jnp.ones(2)])
def test_outside_a_trace_a_tag_returns_its_value(value):
    assert tag(value, "name") is value


def test_random_keys_are_fetched_and_fed():
    g = subgraph(lambda key: tag(jax.random.bits(tag(key, "key")), "bits"), ["key", "bits"])
    key = jax.random.key(1)
    assert g(jax.random.key(0), feed={"key": key}) == {"key": key, "bits": jax.random.bits(key)}


def test_collectives_see_the_axes_round_the_subgraph():
    g = subgraph(lambda x: tag(jax.lax.pmean(x, "rows"), "mean"), "mean")
    for rows in (X, X[:2]):
        assert_close(jax.vmap(g, axis_name="rows")(rows)["mean"][0], rows.mean(0))


def test_pytrees_are_fetched_and_fed_whole():
    def fn(x):
        state = tag({"sin": jnp.sin(x), "rest": (jnp.cos(x), "text", None)}, "state")
        return tag(state["sin"] - state["rest"][0], "out"), tag((), "empty")

    result = subgraph(fn, ["state", "empty"])(X)
    assert (result["empty"], result["state"]["rest"][1:]) == ((), ("text", None))
    assert_close(result["state"]["rest"][0], np.cos(X))
    feed = {"state": {"sin": X, "rest": (FED, "text", None)}, "empty": ()}
    assert_close(subgraph(fn, "out")(SHAPE, feed=feed), {"out": X - FED})
    with pytest.raises(ValueError, match="has 'other' where the tagged value has 'text'"):
        subgraph(fn, "out")(X, feed={"state": {"sin": X, "rest": (FED, "other", None)}})
    with pytest.raises(ValueError, match=r"'state'\['rest'\]\[0\] has the shape \(3,\)"):
        subgraph(fn, "out")(X, feed={"state": {"sin": X, "rest": (X[0], "text", None)}})


def test_settings_stay_python_values_and_keywords_are_passed_on():
    def fn(layer, x, *, double, scale):
        return tag(layer(x) * (2 if double else 1) * scale, "y")

    layer = eqx.nn.Sequential([eqx.nn.Lambda(jnp.sin), eqx.nn.Dropout(0.0)])
    g = subgraph(fn, "y")
    assert_close(g(layer, X, double=True, scale=0.5)["y"], np.sin(X))
    assert_close(g(layer, X, double=False, scale=3.0)["y"], 3 * np.sin(X))


def test_a_number_can_be_fed_for_a_scalar():
    g = subgraph(lambda x: tag(x * tag(x.mean(), "scale"), "y"), "y")
    y = g(jnp.ones(2, jnp.bfloat16), feed={"scale": 3})["y"]
    assert (y.dtype, y.tolist()) == (jnp.bfloat16, [3, 3])


def test_a_fed_integer_does_not_wrap():
    g = subgraph(lambda x: tag(x, "x"), "x")
    assert g(np.uint32(0), feed={"x": 2**31})["x"] == np.uint32(2**31)
    with pytest.raises(ValueError, match=r"is 300, which .* int8 cannot hold"):
        g(np.int8(0), feed={"x": 300})


def test_one_value_can_be_fed_to_every_device_in_shard_map():
    g = subgraph(lambda x: tag(tag(2 * x, "h") * x, "y"), "y")
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    fed = jax.shard_map(
        lambda x: g(x, feed={"h": FED[:2]}), mesh=mesh, in_specs=P("data"), out_specs=P("data")
    )
    assert_close(jax.jit(fed)(X)["y"], np.tile(FED[:2], (2, 1)) * X)


def test_it_is_an_ordinary_function():
    g = subgraph(model, "loss1")
    assert_close(jax.jit(g)(PARAMS, X, feed={"hidden": FED})["loss1"], loss1(FED))
    batched = jax.jit(jax.vmap(lambda h: g(PARAMS, SHAPE, feed={"hidden": h})))(np.stack([H, FED]))
    assert_close(batched["loss1"], np.array([loss1(H), loss1(FED)]))
    grads = jax.jit(jax.grad(lambda p: g(p, X)["loss1"]))(PARAMS)
    assert_close(grads, jax.jit(jax.grad(lambda p: model(p, X)[0]))(PARAMS))
    by_feed = jax.jit(jax.grad(lambda h: g(PARAMS, SHAPE, feed={"hidden": h})["loss1"]))(FED)
    assert_close(by_feed, np.outer(np.cos(FED @ PARAMS["one"]), PARAMS["one"]))


def test_it_may_close_over_tracers_and_be_cut_again():
    def outer(params):
        inner = subgraph(lambda x: model(params, x), "loss1")
        return subgraph(inner, "hidden")(X)["hidden"] + inner(X)["loss1"]

    assert_close(jax.jit(outer)(PARAMS), H + loss1(H))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("wrap", [jax.jit, lambda g: g], ids=["jit", "eager"])
def test_sharded_arguments_keep_their_sharding(axis_type, wrap):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,))
    rows = NamedSharding(mesh, P("data", None))
    g = wrap(subgraph(jax.jit(model), ["hidden", "loss1"]))
    x = jax.device_put(X, rows)
    result = g(PARAMS, x)
    assert result["hidden"].sharding.is_equivalent_to(rows, 2)
    assert_close(result, {"hidden": H, "loss1": loss1(H)})
    assert_close(g(PARAMS, x, feed={"hidden": jax.device_put(FED, rows)})["loss1"], loss1(FED))
    with jax.set_mesh(mesh):
        assert_close(g(PARAMS, x, feed={"hidden": FED})["loss1"], loss1(FED))


def test_the_shardings_of_a_jit_survive_a_cut_inside_it():
    rows = NamedSharding(jax.make_mesh((2,), ("data",), (AxisType.Auto,)), P("data"))
    inner = jax.jit(lambda x: (jnp.cos(x), 2 * tag(jnp.sin(x), "h")), out_shardings=(None, rows))
    result = subgraph(lambda x: tag(inner(x)[1], "y"), ["y", "h"])(X)
    assert result["y"].sharding.is_equivalent_to(rows, 2)
    assert_close(result, {"y": 2 * np.sin(X), "h": np.sin(X)})


def noisy(log, x):
    h = tag(jnp.sin(x), "h")
    jax.debug.callback(lambda v: log.append(float(v)), jnp.cos(h).sum())
    return tag(h * 2, "y")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("keep", [False, True])
def test_effects_run_only_on_request(wrap, keep):
    log = []
    g = subgraph(wrap(functools.partial(noisy, log)), "y", keep_effects=keep)
    assert primitives(g, X)["cos"] == keep
    assert_close(g(X)["y"], 2 * np.sin(X))
    jax.effects_barrier()
    assert_close(log, [np.cos(np.sin(X)).sum()] * keep)


def test_a_callback_whose_result_is_needed_runs():
    def fn(x):
        return tag(jax.experimental.io_callback(np.negative, SHAPE, x), "y")

    assert_close(subgraph(fn, "y")(X)["y"], -X)


def test_a_write_to_a_mutable_argument_is_never_dropped():
    def fn(count, x):
        count[...] += 1
        return tag(x, "x")

    count = jax.new_ref(0)
    subgraph(fn, "x")(count, X)
    assert count[...] == 1


def test_tags_are_listed_with_their_shapes():
    def fn(x):
        _, rows = jax.jit(lambda x: jax.lax.scan(lambda c, r: (c, tag(r[:2], "row")), 0, x))(x)
        return [tag({"n": rows.argmax()}, "best") for _ in range(2)]

    best = TagInfo("best", {"n": jax.ShapeDtypeStruct((), np.int32)}, ())
    row = TagInfo("row", jax.ShapeDtypeStruct((4, 2), np.float32), ("jit", "scan"))
    assert list_tags(fn, SHAPE) == [row, best, best]


def test_remat_policies_see_tags():
    def times_computed(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        fn = jax.checkpoint(lambda x: jnp.sin(tag([jnp.log(x)], "h")[0]).sum(), policy=policy)
        return primitives(jax.grad(fn), X)["log"]

    assert (times_computed("h"), times_computed("other")) == (1, 2)


@pytest.mark.parametrize(
    ("fetch", "feed", "message"),
    [
        ("los1", {}, "fetch 'los1'.*no such tag.*'x', 'hidden', 'loss1', 'loss2'"),
        ("loss1", {"hiden": FED}, "feed 'hiden'.*no such tag.*'hidden'"),
        ("loss1", {"hidden": FED[:1]}, r"shape \(1, 3\), but the tagged value has \(4, 3\)"),
        ("loss1", {"hidden": FED.astype(np.float16)}, "dtype float16, but .* has float32"),
        ("loss1", {"hidden": [FED]}, "structure"),
        ("loss1", {"hidden": SHAPE}, "is a ShapeDtypeStruct. Feed an array"),
        ("loss1", {}, r"args\[1\] is only a ShapeDtypeStruct.*needed for 'loss1'"),
        ([], {}, "fetch is empty"),
    ],
)
def test_bad_names_and_feeds_are_refused(fetch, feed, message):
    with pytest.raises(ValueError, match=message):
        subgraph(model, fetch)(PARAMS, SHAPE, feed=feed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tag("name", X), "The value comes first"),
        (lambda: subgraph("loss1", model), "function to prune first"),
        (lambda: subgraph(model, [1]), "names of tags"),
        (lambda: subgraph(model, None), "names of tags"),
        (lambda: subgraph(model, "x")(PARAMS, X, feed=[X]), "Give a dict"),
        (lambda: subgraph(model, "x")(PARAMS, {1}), "neither an array nor hashable"),
    ],
)
def test_arguments_of_the_wrong_type_are_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["tagged twice", "one jitted function called twice"]
)
def test_a_name_used_twice_is_refused_only_when_asked_for(wrap):
    layer = wrap(lambda x: tag(jnp.sin(x), "h"))

    def fn(x):
        return tag(layer(layer(x)), "y")

    assert_close(subgraph(fn, "y")(X)["y"], np.sin(np.sin(X)))
    with pytest.raises(ValueError, match=r"fetch 'h'.*ambiguous.*2 times.*test_subgraph\.py"):
        subgraph(fn, "h")(X)
    with pytest.raises(ValueError, match=r"feed 'h'.*ambiguous"):
        subgraph(fn, "y")(X, feed={"h": X})
